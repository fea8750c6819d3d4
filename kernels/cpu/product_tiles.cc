#include "kernels/cpu/product_tiles.h"

#include <algorithm>

#include "kernels/cpu/gemm.h"

namespace halfpipe::cpu {
namespace {

// Work is counted in multiply-adds. These are the costs of fetching and widening an operand's
// element, of storing a sum, and of starting on a matrix.
constexpr int64_t kFetchWork = 10;
constexpr int64_t kSumWork = 16;
constexpr int64_t kMatrixWork = 10'000;
constexpr double kSecondsPerWork = 2e-11;
// Less is not worth handing to another core, and more would keep other calls waiting.
constexpr double kLeastTileWork = 3e5;
constexpr double kMostTileWork = 3e8;

double WorkOf(const ProductSize& size, int64_t rows) {
  const auto depth = static_cast<double>(size.depth);
  const auto columns = static_cast<double>(size.columns);
  return static_cast<double>(rows) * (columns * (depth + kSumWork) + depth * kFetchWork) +
         static_cast<double>(DivideUp(rows, size.rows)) *
             (columns * depth * kFetchWork + kMatrixWork);
}

}  // namespace

double SecondsToMultiply(const ProductSize& size, int64_t rows) {
  return WorkOf(size, rows) * kSecondsPerWork;
}

ProductTiles::ProductTiles(const ProductSize& size, int64_t tile_depth, const Share& share)
    : begin_(share.begin), end_(share.end), period_(size.rows) {
  if (begin_ / size.rows == (end_ - 1) / size.rows) origin_ = begin_;
  const double work =
      std::clamp(WorkOf(size, share.rows()) / share.workers, kLeastTileWork, kMostTileWork);
  const auto fitting = [&](double each) {
    return std::max<int64_t>(static_cast<int64_t>(work / each), 1);
  };
  const int64_t panel = PanelColumns();
  const int64_t rows = std::min(size.rows, share.rows());

  // Columns are cut first, down to one panel, since each tile fetches its own part of `b`.
  const int64_t row_work = (std::min(panel, size.columns) + kFetchWork) * (tile_depth + kSumWork);
  const int64_t most_rows =
      std::clamp<int64_t>(fitting(static_cast<double>(row_work)), 16, kMaxTileRows);
  // A narrow product may run transposed, with its rows as panels.
  const int64_t row_step = size.columns < panel && most_rows >= panel ? panel : 1;
  group_rows_ = std::min(rows, EvenPart(rows, most_rows / row_step * row_step, row_step));

  const double tile_work = WorkOf({size.rows, size.columns, tile_depth}, group_rows_);
  const int64_t most_columns = std::min(fitting(tile_work / static_cast<double>(size.columns)) + 1,
                                        MaxTileElements() / group_rows_);
  if (group_rows_ == size.rows) period_ = group_rows_ *= fitting(tile_work);

  const int64_t first = GroupOf(begin_);
  grid_ = {{first, GroupOf(end_ - 1) + 1 - first, 0, size.columns},
           1,
           EvenPart(size.columns, most_columns, panel)};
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
