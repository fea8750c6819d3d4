// How the flash attention kernel cuts its queries and keys.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/cuda/driver/context.h"

namespace halfpipe::cuda {

// What the queries of a batch, which share their keys, have for a mask.
enum class MaskRows : uint8_t { kNone, kShared, kOwn };

// The template arguments of kernel::flash::Attention that set its sizes.
struct FlashTiling {
  // `rows` counts the queries of a batch. The number of keys plays no part, so a cache that grows
  // keeps its kernel.
  static FlashTiling For(int64_t rows, int64_t depth, int64_t width, MaskRows mask);

  int rows() const { return row_warps * warp_rows; }
  int keys() const { return key_warps * warp_keys; }
  int threads() const { return row_warps * key_warps * kernel::kWarpThreads; }
  int shared_bytes() const;
  // Of the summaries that one block leaves when the keys are split.
  int summary_bytes() const;
  // As a kernel::flash::Tiling.
  std::string Type() const;

  // Among how many blocks to split the keys of each of `tiles` tiles.
  int64_t Splits(int64_t tiles, int64_t key_count, const Properties& gpu) const;

  // The features of keys and of values, rounded up.
  int depth = 0;
  int width = 0;
  int row_warps = 1;
  int key_warps = 1;
  int warp_rows = 0;
  int warp_keys = 0;
  int stages = 1;
  int resident_blocks = 1;
};

}  // namespace halfpipe::cuda
