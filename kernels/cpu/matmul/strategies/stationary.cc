// Products with little depth or few columns, and batches of small ones. In these a sum, or an
// element of `a`, takes part in too few multiply-adds to pay for a round trip through L2. So a
// block of `b` stays in cache while strips of `a` pass by it, each widened into L1 or read in
// place, and the sums go from the registers to the output, or strip by strip to the epilogue.
#include <algorithm>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/matrices.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/matmul/strided_product.h"
#include "kernels/simd/non_temporal.h"

namespace halfpipe::cpu {
namespace {

// A multiple of every microkernel's rows, and of an interleaved group's.
constexpr int64_t kRowStep = 48;

// A position in a batch, or a size, along each of the loops from the outermost to the innermost.
struct Loops {
  int64_t products = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  int64_t rows = 0;
};

// The size of a strip of `a` and of a block of `b`. A strip and one panel of the block share L1.
Loops StepsFor(const Batch& batch, int64_t panel) {
  constexpr int64_t kMostDepth = 512;
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t strip_floats = Caches().l1 / 3;
  // Each row of a strip is a memory stream, which is slow if it is short.
  const int64_t least_depth = a.column_stride == 1 ? 128 : 64;
  const int64_t fitting = 2 * strip_floats / (std::min(rows, panel) + std::min(columns, panel));
  const int64_t most_depth = std::clamp(fitting, least_depth, kMostDepth);

  Loops steps{.products = 1};
  steps.depth = std::min(depth, EvenPart(depth, most_depth, simd::kStridedDepthPerTick));
  steps.columns = std::min(columns, EvenPart(columns, Caches().l2 / 8 / steps.depth, panel));
  // Each row of a wide output is a stream too. A transposed strip needs rows to fill cache lines.
  const int64_t row_step = columns > panel || a.column_stride != 1 ? kRowStep : kRowStep / 2;
  const int64_t most_rows = columns > 2 * panel ? kRowStep : strip_floats / steps.depth;
  steps.rows = std::min(rows, RoundUp(most_rows, row_step));
  if (steps.rows == rows && steps.columns == columns && steps.depth == depth) {
    steps.products = std::clamp<int64_t>(strip_floats / (depth * (rows + columns)), 1, batch.count);
  }
  return steps;
}

// Whether each strip's sums should go to a sink at once. They must be whole rows, and enough work
// to pay for a call of the epilogue.
bool FinishesStripByStrip(const Batch& batch) {
  constexpr int64_t kLeastBlockElements = 16 << 10;
  const auto& [a, b, rows, columns, depth] = batch.first;
  if (batch.count > 1 || columns <= PanelColumns() || columns * depth < kLeastBlockElements) {
    return false;
  }
  const Loops steps = StepsFor(batch, PanelColumns());
  return steps.columns == columns && steps.depth == depth;
}

class BatchMultiplier {
 public:
  // With a sink, `output` has the rows for one strip.
  BatchMultiplier(const Batch& batch, const Output& output)
      : batch_(batch),
        whole_(batch.first),
        output_(output),
        lanes_(simd::BestMicrokernels().lanes),
        panel_(PanelColumns()),
        steps_(StepsFor(batch, panel_)) {}

  absl::Status Run() {
    const int64_t a_floats = Matrices::RoomFor(steps_.products * steps_.rows * steps_.depth);
    const int64_t b_floats = Matrices::RoomFor(steps_.products * steps_.depth * steps_.columns);
    const int64_t pitch = steps_.depth < whole_.depth ? OddLinesOf(steps_.columns) : 0;
    HP_ASSIGN_OR_RETURN(a_room_, PackingScratch(a_floats + b_floats + whole_.rows * pitch));
    b_room_ = a_room_ + a_floats;
    partial_sums_ = StripOfFloats(b_room_ + b_floats, pitch);
    for (Loops at; at.products < batch_.count; at = NextBlock(at)) {
      HP_RETURN_IF_ERROR(MultiplyBlock(at));
    }
    return absl::OkStatus();
  }

 private:
  Loops NextBlock(const Loops& at) const {
    if (at.depth + steps_.depth < whole_.depth)
      return {at.products, at.columns, at.depth + steps_.depth};
    if (at.columns + steps_.columns < whole_.columns)
      return {at.products, at.columns + steps_.columns};
    return {std::min(at.products + steps_.products, batch_.count)};
  }

  // These also describe what would follow the batch.
  int64_t CountAt(const Loops& at) const {
    const int64_t left = batch_.count - at.products;
    return left > 0 ? std::min(steps_.products, left) : steps_.products;
  }
  int64_t DepthAt(const Loops& at) const { return std::min(steps_.depth, whole_.depth - at.depth); }
  Matrices StripAt(const Loops& at) const {
    return {batch_[at.products].a.From(at.rows, at.depth), CountAt(at), batch_.a_stride,
            std::min(steps_.rows, whole_.rows - at.rows), DepthAt(at)};
  }
  Matrices BlockAt(const Loops& at) const {
    return {batch_[at.products].b.From(at.depth, at.columns), CountAt(at), batch_.b_stride,
            DepthAt(at), std::min(steps_.columns, whole_.columns - at.columns)};
  }

  // The columns of the panel that starts at `column`. A last one that would not fill a vector is
  // moved back, and computes some columns again.
  Rect PanelAt(int64_t column) const {
    const int64_t first = std::max<int64_t>(std::min(column, whole_.columns - lanes_), 0);
    return {.column = first, .columns = std::min(panel_, whole_.columns - first)};
  }

  // Returns the first panel. Any others follow it in `b_room_`.
  simd::FloatMatrices WidenBlock(const Loops& at, const Matrices& block) const {
    if (whole_.columns <= panel_) return block.InRows(b_room_);
    Matrices part = block;
    for (int64_t column = 0; column < block.columns; column += panel_) {
      const Rect panel = PanelAt(at.columns + column);
      part.first = block.first.From(0, panel.column - at.columns);
      part.columns = panel.columns;
      part.Pack(b_room_ + column * block.count * block.rows, panel_);
    }
    return {b_room_, block.rows * panel_, panel_};
  }

  absl::Status MultiplyBlock(Loops at) const {
    const Matrices block = BlockAt(at);
    const simd::FloatMatrices b = WidenBlock(at, block);
    const Loops next = NextBlock(at);
    // What follows a batch in memory is usually the next one.
    const bool has_next = next.products < batch_.count || batch_.count > 1;
    const int64_t strip_ticks = block.count * DivideUp(steps_.rows, simd::kStridedRowsPerTick) *
                                DivideUp(block.rows, simd::kStridedDepthPerTick) *
                                DivideUp(block.columns, panel_);
    simd::Prefetchers ahead;
    if (has_next) ahead[1] = BlockAt(next).PrefetcherFor(whole_.rows / steps_.rows * strip_ticks);
    for (Loops below = at; at.rows < whole_.rows; at.rows += steps_.rows) {
      below.rows += steps_.rows;
      if (below.rows < whole_.rows || has_next)
        ahead[0] = StripAt(below.rows < whole_.rows ? below : next).PrefetcherFor(strip_ticks);
      MultiplyStrip(at, b, block.columns, ahead);
      if (output_.sink == nullptr) continue;
      HP_RETURN_IF_ERROR((*output_.sink)(at.rows, StripAt(at).rows, output_.rows));
    }
    return absl::OkStatus();
  }

  void MultiplyStrip(const Loops& at, const simd::FloatMatrices& b, int64_t columns,
                     simd::Prefetchers& ahead) const {
    const Matrices strip = StripAt(at);
    const bool is_last = at.depth + strip.columns == whole_.depth;
    const Output to = is_last ? output_ : Output{partial_sums_, DType::kF32};
    simd::StridedProduct product{.count = strip.count,
                                 .rows = strip.rows,
                                 .depth = strip.columns,
                                 .a = strip.AsFloats(a_room_),
                                 .b = b,
                                 .sums_pitch = partial_sums_.pitch,
                                 .c_pitch = to.rows.pitch,
                                 .c_end = is_last ? OutputEnd() : partial_sums_.Row(whole_.rows),
                                 .c_type = to.dtype};
    std::byte* const output =
        output_.rows.Row(output_.sink != nullptr ? 0 : at.products * whole_.rows + at.rows);
    for (int64_t column = 0; column < columns; column += panel_) {
      const Rect panel = PanelAt(at.columns + column);
      std::byte* const partial = partial_sums_.Row(at.rows) + column * SizeOf(DType::kF32);
      product.columns = panel.columns;
      product.b.data = b.data + column * product.count * product.depth;
      product.sums = at.depth > 0 ? partial : nullptr;
      product.c = is_last ? output + panel.column * SizeOf(to.dtype) : partial;
      const intptr_t edges = reinterpret_cast<intptr_t>(product.c) | product.c_pitch |
                             panel.columns * SizeOf(to.dtype);
      product.non_temporal = to.non_temporal && edges % kCacheLineBytes == 0;
      simd::MultiplyStrided(product, ahead);
    }
  }

  const std::byte* OutputEnd() const {
    const int64_t rows = output_.sink != nullptr ? steps_.rows : batch_.count * whole_.rows;
    return output_.rows.Row(rows - 1) + whole_.columns * SizeOf(output_.dtype);
  }

  const Batch& batch_;
  const Product& whole_;
  const Output output_;
  const int64_t lanes_;
  const int64_t panel_;
  const Loops steps_;
  float* a_room_ = nullptr;
  float* b_room_ = nullptr;
  // For the columns of one block, between one step of the depth and the next.
  Strip partial_sums_;
};

class StationaryStrategy final : public Strategy {
 public:
  std::string name() const override { return "stationary right operand"; }

  bool CanRun(const Batch& shape) const override { return shape.first.depth <= kChainDepth; }

  bool IsFastFor(const Batch& shape) const override {
    // Up to this depth, storing a sum takes longer than computing it.
    constexpr int64_t kTinyDepth = 32;
    const auto& [a, b, rows, columns, depth] = shape.first;
    if (IsBatchOfSmallProducts(shape)) return true;
    if (a.interleaved != nullptr) return false;
    if (depth <= kTinyDepth) return true;
    const Strategy& pairs = PanelsOfPairs(Orientation::kAsGiven);
    if (pairs.CanRun(shape) && pairs.IsFastFor(shape)) return false;
    // With enough depth, transposing `a` costs less than leaving vectors partly empty does.
    if (depth > 2 * kTinyDepth && rows >= PanelColumns() &&
        Panels(Orientation::kTransposed).IsFastFor(shape)) {
      return false;
    }
    // A wider block is packed into L2 instead of L1, which takes many rows to pay for. Narrow
    // panels also make for more calls of the microkernel.
    return columns <= PanelColumns() || depth <= std::min(2 * PanelColumns(), rows);
  }

  Tiling TilingFor(const Batch& shape) const override {
    constexpr int64_t kMostRows = 8 << 10;
    constexpr int64_t kTileElements = 64 << 10;
    constexpr int64_t kBatchSums = 32 << 10;
    constexpr int64_t kBatchFactors = 256 << 10;
    const auto& [a, b, rows, columns, depth] = shape.first;
    Tiling tiling = PanelTiling();
    tiling.row_step = kRowStep;
    // With little depth, `b` is soon packed, and it matters more to write whole rows of the output.
    tiling.good_rows = std::clamp(4 * depth, kRowStep, tiling.good_rows);
    tiling.most_rows = RoundUp(
        std::clamp(kTileElements / (columns + depth), tiling.good_rows, kMostRows), kRowStep);
    tiling.most_products = std::clamp<int64_t>(
        std::min(kBatchSums / (rows * columns), kBatchFactors / (depth * (rows + columns))), 1,
        shape.count);
    // Such a tile's sums need not fit L2, so a tall product packs `b` less often.
    if (FinishesStripByStrip(shape)) {
      constexpr int64_t kLeastTiles = 32;
      const int64_t factor = std::clamp<int64_t>(rows / (kLeastTiles * tiling.most_rows), 1, 8);
      tiling.most_rows *= factor;
      tiling.most_elements *= factor;
    }
    // So that no tile cuts a matrix of a batch.
    if (tiling.most_products > 1) tiling.least_rows = std::min(rows, tiling.most_rows);
    return tiling;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Output output) const override {
    const int64_t columns = batch.first.columns;
    // The microkernel would write into the gaps between rows that are shorter than a vector.
    const bool overruns =
        columns < LanesFor(columns) && output.rows.pitch != columns * SizeOf(output.dtype);
    thread_local Scratch scratch;
    if (output.sink != nullptr && FinishesStripByStrip(batch)) {
      HP_ASSIGN_OR_RETURN(float* sums,
                          scratch.Get<float>(StepsFor(batch, PanelColumns()).rows * columns));
      HP_RETURN_IF_ERROR(
          BatchMultiplier(batch, {.rows = StripOfFloats(sums, columns), .sink = output.sink})
              .Run());
      return output.rows;
    }
    if (output.rows.data == nullptr || overruns) {
      HP_ASSIGN_OR_RETURN(float* sums,
                          scratch.Get<float>(batch.count * batch.first.rows * columns));
      output = {StripOfFloats(sums, columns), DType::kF32};
    }
    HP_RETURN_IF_ERROR(BatchMultiplier(batch, output).Run());
    if (output.non_temporal) simd::FinishNonTemporalCopies();
    return output.rows;
  }
};

}  // namespace

const Strategy& Stationary() {
  static const StationaryStrategy strategy;
  return strategy;
}

}  // namespace halfpipe::cpu
