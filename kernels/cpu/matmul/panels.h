// The cache blocking of one tile of a matrix product.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

// An element of a product is summed in chains of this many multiply-adds, and then the chains'
// sums are added, all in order. Its bits thus depend on its own row and column alone.
inline constexpr int64_t kChainDepth = 4096;

// The most rows of a tile, and elements. Its sums then share L2 with the packed rows of `a`.
inline constexpr int64_t kMaxTileRows = 264;
int64_t MaxTileElements();

struct Product {
  simd::Matrix a;
  simd::Matrix b;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;

  Product ChainAt(int64_t start) const {
    return {a.From(0, start), b.From(start, 0), rows, columns,
            std::min(kChainDepth, depth - start)};
  }
};

// Returns a @ b as f32, in memory that is the calling thread's until its next call. Narrow rows
// come end to end.
absl::StatusOr<Strip> Multiply(const Product& product);

// The same, straight into rows of f32. Returns false, having done nothing, if that would not pay.
absl::StatusOr<bool> MultiplyInto(const Product& product, Strip to);

// Scratch for whichever blocking the calling thread is running, until its next call.
absl::StatusOr<float*> PackingRoom(int64_t floats);

// The columns that one microkernel covers.
int64_t PanelColumns();

}  // namespace halfpipe::cpu
