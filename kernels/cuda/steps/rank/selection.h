// The best k of each row by selection, over columns that come a chunk at a time. Each chunk takes
// one or two launches, and the last of them writes the results.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kernels/compiler/plan/loop_nest.h"
#include "kernels/cuda/kernel/selection_abi.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

kernel::RowArray RowArrayOf(const View& view);

// The access that holds the scores, if the tape only loads them and they are contiguous along rows.
std::optional<int> StoredScores(const LoopNest& nest);

// The kernels for one k and one pair of types.
class Selector {
 public:
  static bool Takes(const Shape& shape, int64_t k) {
    return k <= kernel::kMostSelectionThreads && std::ssize(shape) <= kernel::kMostLeadingAxes + 1;
  }

  // `scores` and `values` have the same lane.
  Selector(int64_t k, DType scores, DType values);

  int k() const { return k_; }
  int key_bytes() const { return key_bytes_; }
  // Whether whole rows of this length go to the kernel for short rows.
  bool IsShort(int64_t columns) const;
  const std::string& source(bool is_short) const { return is_short ? short_source_ : source_; }
  int64_t heap_bytes() const;

 private:
  int k_;
  int key_bytes_;
  std::string source_;
  std::string short_source_;
};

class RunningSelection {
 public:
  // `shape` is that of all the scores, and has fewer than 2^30 rows. The two views have its leading
  // axes, and then the ranks.
  RunningSelection(const LaunchContext& launch, const Selector& selector, const Shape& shape,
                   const View& values, const View& positions);

  // Takes the next columns of every row, fewer than 2^30, which are contiguous in `scores`.
  absl::Status Add(const View& scores, int64_t columns);

 private:
  absl::Status SelectFromShortRows();
  absl::Status SelectByBlocks();
  // Launches `blocks` blocks, each of which has `keys` keys.
  absl::Status LaunchStage(kernel::SelectionStage stage, int64_t blocks, int64_t keys);

  const LaunchContext& launch_;
  const Selector& selector_;
  const int64_t row_length_;
  DeviceMemory carry_;
  kernel::SelectionArguments arguments_ = {};
};

}  // namespace halfpipe::cuda
