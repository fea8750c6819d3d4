// How a share of a product is cut into tiles.
#pragma once

#include <cstdint>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/matmul/strategy.h"

namespace halfpipe::cpu {

// The size and the costs of one matrix of a batch.
struct ProductSize {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  double tape_seconds = 0;  // the epilogue's time for each element
  Costs costs;
};

// A rough estimate for `rows` rows, counted across the batch, on one core.
double SecondsToMultiply(const ProductSize& size, int64_t rows);

// A tile's rows either lie within one matrix, or are whole matrices, clipped to the share.
class ProductTiles {
 public:
  // Each tile covers `tile_depth` of K, which is all of it unless K is split.
  ProductTiles(const ProductSize& size, int64_t tile_depth, const Tiling& tiling,
               const Share& share);

  int64_t size() const { return grid_.size(); }
  Rect operator[](int64_t index) const;
  // The same tiles in another order, in which consecutive ones have different rows.
  Rect ByColumns(int64_t index) const {
    const int64_t groups = grid_.whole.rows;
    return (*this)[index % groups * (size() / groups) + index / groups];
  }

 private:
  int64_t GroupOf(int64_t row) const;
  int64_t StartOf(int64_t group) const;

  int64_t begin_;
  int64_t end_;
  // Rows are cut into groups of `group_rows_`, from `origin_` on. The cutting restarts after every
  // `period_` rows, so that no group straddles a boundary between matrices.
  int64_t origin_ = 0;
  int64_t period_;
  int64_t group_rows_ = 1;
  Grid grid_;  // one row of the grid for each group of rows
};

}  // namespace halfpipe::cpu
