// The sizes by which a GPU's work is cut. Tests shrink them, so that small tensors take every path.
#pragma once

#include <cstdint>

#include "kernels/base/arithmetic.h"

namespace halfpipe::cuda {

inline constexpr int64_t kMiB = int64_t{1} << 20;

struct Tuning {
  // Bands in flight: one each to upload, compute and download, and one whose worker is on the host.
  int streams = 4;
  // Each of a stream's two pinned buffers.
  int64_t staging_bytes = 4 * kMiB;

  // A band ends at the first of these. Its work is counted in elements of a map.
  int64_t band_transfer_bytes = 8 * kMiB;
  int64_t band_scratch_bytes = 64 * kMiB;
  int64_t band_work = int64_t{1} << 30;

  // The most f32 values that one kernel leaves for the next. 0: from the L2's size.
  int64_t chunk_elements = 0;
  // A longer row is split across blocks. A multiple of kernel::kGroup.
  int64_t segment_length = 32768;
  // A deeper product is summed in slices, so that it cannot stall at 2^24.
  int64_t slice_depth = int64_t{1} << 20;

  // Kernels that one GPU compiles at once.
  int compile_threads = 2;
  // Of compiled kernels on the host, and again of loaded ones on each GPU.
  int64_t kernel_cache_bytes = 64 * kMiB;
};

// A value below one unit stays as it is.
constexpr int64_t RoundDownIfAbove(int64_t value, int64_t unit) {
  return value > unit ? value / unit * unit : value;
}

}  // namespace halfpipe::cuda
