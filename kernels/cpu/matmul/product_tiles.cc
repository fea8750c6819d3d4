#include "kernels/cpu/matmul/product_tiles.h"

#include <algorithm>
#include <numeric>

namespace halfpipe::cpu {
namespace {

// Work is counted in multiply-adds.
constexpr double kSecondsPerWork = 2e-11;
// A smaller tile is not worth handing to another core, and a larger one would keep other calls
// waiting.
constexpr double kLeastTileWork = 3e5;
constexpr double kMostTileWork = 3e8;
// Cores seldom run equally fast. To balance the load each gets several tiles, provided that those
// keep at least this much work, and Tiling::good_columns.
constexpr int kTilesPerWorker = 8;
constexpr double kAmpleTileWork = 1e7;

double WorkOfSum(const ProductSize& size) {
  return static_cast<double>(size.depth) + size.costs.per_sum + size.tape_seconds / kSecondsPerWork;
}

double WorkOf(const ProductSize& size, int64_t rows) {
  const auto depth = static_cast<double>(size.depth);
  const auto columns = static_cast<double>(size.columns);
  return static_cast<double>(rows) *
             (columns * WorkOfSum(size) + depth * size.costs.per_operand_element) +
         static_cast<double>(DivideUp(rows, size.rows)) *
             (columns * depth * size.costs.per_operand_element + size.costs.per_product);
}

// How many items that cost `each` fit in `work`, and at least one.
int64_t Fitting(double each, double work) {
  return std::max<int64_t>(static_cast<int64_t>(work / each), 1);
}

}  // namespace

double SecondsToMultiply(const ProductSize& size, int64_t rows) {
  return WorkOf(size, rows) * kSecondsPerWork;
}

ProductTiles::ProductTiles(const ProductSize& size, int64_t tile_depth, const Tiling& tiling,
                           const Share& share)
    : begin_(share.begin), end_(share.end), period_(size.rows) {
  if (begin_ / size.rows == (end_ - 1) / size.rows) origin_ = begin_;
  const double of_worker = WorkOf(size, share.rows()) / share.workers;
  const double most_work = std::clamp(of_worker, kLeastTileWork, kMostTileWork);
  const double good_work =
      share.workers == 1
          ? most_work
          : std::min(most_work, std::max(of_worker / kTilesPerWorker, kAmpleTileWork));
  const int64_t panel = tiling.column_step;
  const int64_t rows = std::min(size.rows, share.rows());

  // Columns are cut first, down to one panel, since each tile fetches its own part of `b`.
  ProductSize tiled = size;
  tiled.depth = tile_depth;
  const double row_work =
      (static_cast<double>(std::min(panel, size.columns)) + size.costs.per_operand_element) *
      WorkOfSum(tiled);
  const int64_t most_rows =
      std::clamp(Fitting(row_work, most_work), tiling.least_rows, tiling.most_rows);
  const int64_t row_step = most_rows >= tiling.row_step ? tiling.row_step : 1;
  group_rows_ = std::min(rows, EvenPart(rows, most_rows / row_step * row_step, row_step));

  const double tile_work = WorkOf(tiled, group_rows_);
  const double column_work = tile_work / static_cast<double>(size.columns);
  const int64_t most_columns =
      std::min({Fitting(column_work, most_work) + 1,
                std::max(Fitting(column_work, good_work) + 1, tiling.good_columns),
                tiling.most_elements / group_rows_});
  if (group_rows_ == size.rows) {
    period_ = group_rows_ *= std::max(Fitting(tile_work, good_work), tiling.least_products);
  }

  const int64_t first = GroupOf(begin_);
  const int64_t groups = GroupOf(end_ - 1) + 1 - first;
  // If the columns are cut at all, make the tile count a multiple of the worker count, so that all
  // workers finish together.
  int64_t parts = DivideUp(size.columns, RoundUp(most_columns, panel));
  if (parts > 1) parts = RoundUp(parts, share.workers / std::gcd<int64_t>(groups, share.workers));
  grid_ = {{first, groups, 0, size.columns}, 1, RoundUp(DivideUp(size.columns, parts), panel)};
}

Rect ProductTiles::operator[](int64_t index) const {
  const Rect cell = grid_[index];
  const int64_t row = std::max(StartOf(cell.row), begin_);
  return {row, std::min(StartOf(cell.row + 1), end_) - row, cell.column, cell.columns};
}

int64_t ProductTiles::GroupOf(int64_t row) const {
  row -= origin_;
  return row / period_ * DivideUp(period_, group_rows_) + row % period_ / group_rows_;
}

int64_t ProductTiles::StartOf(int64_t group) const {
  const int64_t per_period = DivideUp(period_, group_rows_);
  return origin_ + group / per_period * period_ + group % per_period * group_rows_;
}

}  // namespace halfpipe::cpu
