// The best k of each row by sorting, for any k, over columns that come a chunk at a time. The
// columns are collected, and cut back to the best k whenever their room is full.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda/steps/rank/row_sorter.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {

// The kernels for one k, one rank of shapes and one type of results.
struct TopKSorter {
  TopKSorter(int64_t kept, int rank, DType values);

  int64_t heap_bytes() const {
    return collect.heap_bytes() + prune.heap_bytes() + finish.heap_bytes();
  }

  int64_t k;
  DType scores;  // the type of a lane
  TapeKernel collect;
  RowSorter prune;
  RowSorter finish;
};

class RunningTopK {
 public:
  // `shape` is that of all the scores. The two views have its leading axes, and then the ranks.
  RunningTopK(const LaunchContext& launch, const TopKSorter& sorter, Shape shape, View values,
              View positions);

  // Takes the next columns of every row.
  absl::Status Add(const View& scores, int64_t columns);

 private:
  // The scores that may be among the best, and their positions. Those that tie are in order.
  struct Candidates {
    ScratchArray scores;
    ScratchArray positions;
  };

  Shape ShapeWith(int64_t columns) const;
  Shape StartAt(int64_t column) const;
  absl::StatusOr<Candidates> Allocate() const;
  absl::Status Collect(const View& scores, int64_t columns);
  absl::Status SortCandidates(const RowSorter& sorter, const View& values,
                              const View& positions) const;

  const LaunchContext& launch_;
  const TopKSorter& sorter_;
  const Shape shape_;
  const View values_;
  const View positions_;
  Candidates candidates_;
  // These count the columns of one row.
  int64_t room_ = 0;
  int64_t held_ = 0;
  int64_t seen_ = 0;
};

}  // namespace halfpipe::cuda
