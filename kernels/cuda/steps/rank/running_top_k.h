// The best k of each row by a merge sort, for any k, over columns that come a chunk at a time.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

class RunningTopK {
 public:
  // How many scores a chunk may have, if its candidates are to take about the memory of `budget`
  // f32s.
  static int64_t ChunkElements(int64_t k, int64_t budget);

  RunningTopK(const LaunchContext& launch, int64_t rows, int64_t k, Lane lane)
      : launch_(launch), rows_(rows), k_(k), integers_(lane == Lane::kInteger ? 1 : 0) {}

  // Takes the next columns of every row: dense scores, f32 or i64 as the lane says.
  absl::Status Add(const View& scores, int64_t columns);

  // The result, as views over `shape`, whose last axis is k. At least k columns must have been
  // added.
  View Values(const Shape& shape) const;
  View Positions(const Shape& shape) const;

 private:
  // kernel::Candidate[rows][count][length]
  struct Runs {
    DeviceMemory memory;
    int64_t count = 0;
    int64_t length = 0;

    // Runs `first`, `first + step`, ... of each row.
    kernel::RunList Every(int64_t first, int64_t step) const;
  };

  absl::StatusOr<Runs> Allocate(int64_t count, int64_t length) const;
  absl::StatusOr<Runs> Select(Word scores, int64_t columns) const;
  absl::StatusOr<Runs> Merge(const kernel::RunList& first, const kernel::RunList& second) const;
  View Member(size_t offset, DType dtype, const Shape& shape) const;

  const LaunchContext& launch_;
  const int64_t rows_;
  const int64_t k_;
  const Word integers_;
  int64_t columns_seen_ = 0;
  Runs best_;
};

}  // namespace halfpipe::cuda
