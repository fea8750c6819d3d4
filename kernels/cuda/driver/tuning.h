// The sizes by which a GPU's work is cut. Tests shrink them, so that small tensors take every path.
#pragma once

#include <chrono>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/cuda/driver/fast_paths.h"

namespace halfpipe::cuda {

inline constexpr int64_t kMiB = int64_t{1} << 20;

struct Tuning {
  // The bands in flight: one each to upload, compute and download, and one whose worker is busy on
  // the host.
  int streams = 4;
  // The size of each of a stream's two pinned buffers.
  int64_t staging_bytes = 4 * kMiB;

  // A band is as large as these three limits allow. Work is counted as in Work::map_elements. The
  // scratch is also at most a 32nd of the GPU's memory.
  int64_t band_transfer_bytes = 8 * kMiB;
  int64_t band_scratch_bytes = 512 * kMiB;
  int64_t band_work = int64_t{1} << 32;

  // The most f32 values that one kernel leaves in scratch for the next. With 0, it is derived from
  // the size of L2.
  int64_t chunk_elements = 0;
  // A longer row is split across blocks, unless its kernel holds it in registers. A multiple of
  // kernel::kGroup.
  int64_t segment_length = 32768;
  // A product with a larger K is summed in slices. One f32 accumulator would stop growing once it
  // is 2^24 times its addends.
  int64_t slice_depth = int64_t{1} << 20;
  // A column reduction spreads its work over more threads while it has fewer than this many for
  // each multiprocessor.
  int64_t threads_to_fill = 2048;

  // Temporaries of up to this size lie side by side in one block. With 0, each has an allocation of
  // its own, so that a checker sees an overrun.
  int64_t packed_bytes = 256 * kMiB;
  // The limit for the blocks and graphs that wait for their plan's next job. It is also at most a
  // 16th of the GPU's memory.
  int64_t replay_bytes = 2048 * kMiB;
  // Whether launches that repeat are replayed as CUDA graphs.
  bool graphs = true;
  // How long a wait polls before its thread sleeps. Waking up takes tens of microseconds.
  std::chrono::microseconds poll_time{200};

  // Kernels that one GPU compiles at once.
  int compile_threads = 2;
  // The limit for compiled kernels on the host, and separately for the loaded ones on each GPU.
  int64_t kernel_cache_bytes = 64 * kMiB;

  // Whether a product's own kernel is timed against cuBLASLt. If not, the kernel always serves.
  bool times_products = true;
  // Not used, even if the GPU has the instructions for them.
  FastPaths switched_off;
};

// Rounds down to a multiple of `unit`, but leaves a smaller value as it is.
constexpr int64_t RoundDownIfAbove(int64_t value, int64_t unit) {
  return value > unit ? value / unit * unit : value;
}

}  // namespace halfpipe::cuda
