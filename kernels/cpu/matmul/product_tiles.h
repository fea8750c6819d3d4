// How a share of a product is cut into tiles.
#pragma once

#include <cstdint>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/matmul/strategy.h"

namespace halfpipe::cpu {

// Of one matrix of a batch.
struct ProductSize {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  double tape_seconds = 0;  // for each sum
  Costs costs;
};

// For `rows` of the batch on one core, roughly.
double SecondsToMultiply(const ProductSize& size, int64_t rows);

// A tile's rows lie within one matrix, or are whole matrices but for the share's ends.
class ProductTiles {
 public:
  // A tile goes through `tile_depth` of the depth.
  ProductTiles(const ProductSize& size, int64_t tile_depth, const Tiling& tiling,
               const Share& share);

  int64_t size() const { return grid_.size(); }
  Rect operator[](int64_t index) const;

 private:
  int64_t GroupOf(int64_t row) const;
  int64_t StartOf(int64_t group) const;

  int64_t begin_;
  int64_t end_;
  // Groups of rows start at `origin_`, and afresh after each `period_` rows.
  int64_t origin_ = 0;
  int64_t period_;
  int64_t group_rows_ = 1;
  Grid grid_;  // its rows are groups
};

}  // namespace halfpipe::cpu
