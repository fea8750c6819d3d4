// Products of so few rows that reading `b` from memory is most of the work. It is not packed, but
// streamed through once, 16 rows or columns at a time, and widened in registers.
#include <algorithm>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/chained_strategy.h"
#include "kernels/cpu/matmul/strategies/row_groups.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/processor.h"

namespace halfpipe::cpu {
namespace {

using simd::Microkernels;
using simd::Prefetcher;

constexpr int64_t kStreams = Microkernels::kColumnsInPlace;

// Computes the first `columns`, which are whole panels. Each memory stream is a row of `b`.
absl::Status AlongRows(const Product& product, int64_t columns, const Microkernels::ByRows& kernels,
                       float* sums, int64_t pitch, ChainStart from) {
  const RowGroups groups(product.rows);
  // More rows mean more sums to load and store on each sweep. More streams make for fewer sweeps.
  const int64_t streams = kStreams * groups.size();
  const int64_t width = PanelColumns();
  const int64_t a_pitch = OddLinesOf(product.depth);
  // Long rows are the many streams that some CPUs prefer. Their hardware prefetcher follows those,
  // and more requests only get in its way.
  constexpr int64_t kLongRowBytes = 2 << 10;
  const bool prefetches = simd::PreferredStreams() == 1 || groups.size() > 1 ||
                          columns * SizeOf(product.b.dtype) < kLongRowBytes;
  HP_ASSIGN_OR_RETURN(float* a, PackingScratch(product.rows * a_pitch));
  Prefetcher none;
  simd::WidenMatrix(product.a, product.rows, product.depth, a, a_pitch, none);
  for (int64_t start = 0; start < product.depth; start += streams) {
    simd::MicroProduct whole{.a = a + start,
                             .a_pitch = a_pitch,
                             .b_pitch = product.b.row_stride,
                             .depth = std::min(streams, product.depth - start),
                             .c_pitch = pitch,
                             .starts_chain = start == 0 && from == ChainStart::kFromZero};
    const int64_t ticks = columns / width * groups.size() * streams / simd::kDepthPerTick;
    const int64_t next = start + whole.depth;
    Prefetcher ahead;
    if (prefetches) {
      ahead = product.b.From(next, 0).PrefetcherFor(std::min(streams, product.depth - next),
                                                    columns, ticks);
    }
    for (int64_t column = 0; column < columns; column += width) {
      whole.b = product.b.From(start, column).data;
      whole.c = sums + column;
      groups.ForEach(whole, [&](const simd::MicroProduct& part, int64_t rows) {
        kernels[rows - 1](part, ahead);
      });
    }
  }
  return absl::OkStatus();
}

// Packs `a` in the order that Microkernels::InPlace::down_columns expects.
void PackSteps(const Product& product, int64_t step, float* to) {
  const int64_t steps = product.depth / step;
  const int64_t step_floats = product.rows * step;
  Prefetcher none;
  for (int64_t row = 0; row < product.rows; ++row) {
    simd::Matrix folded = product.a.From(row, 0);
    folded.row_stride = step * folded.column_stride;
    simd::WidenMatrix(folded, steps, step, to + row * step, step_floats, none);
  }
  if (product.depth % step == 0) return;
  simd::WidenMatrix(product.a.From(0, product.depth - step), product.rows, step,
                    to + steps * step_floats, step, none);
}

// On a CPU that prefers many memory streams, the columns are cut into 16 contiguous ranges, and
// each call of the microkernel takes one column from each, which makes 16 long sequential streams.
// The sums then come out interleaved, and are transposed back below. On other CPUs, and for the
// leftover columns, each call takes 16 adjacent columns.
//
// The last call may compute some columns again. That would add to them twice with kFromSums, which
// therefore needs a multiple of 16 columns.
absl::Status DownColumns(const Product& product, Microkernels::Kernel kernel, int64_t step,
                         float* sums, int64_t pitch, ChainStart start) {
  const bool starts_chain = start == ChainStart::kFromZero;
  HP_DCHECK(starts_chain || product.columns % kStreams == 0);
  const int64_t share =
      starts_chain && simd::PreferredStreams() > 1 ? product.columns / kStreams : 0;
  const int64_t a_floats = product.rows * RoundUp(product.depth, step);
  const int64_t interleaved_pitch = OddLinesOf(share * kStreams);
  HP_ASSIGN_OR_RETURN(float* a, PackingScratch(a_floats + product.rows * interleaved_pitch));
  float* interleaved = a + a_floats;
  PackSteps(product, step, a);

  const auto multiply = [&](const simd::Matrix& b, const simd::Matrix& later, float* c,
                            int64_t c_pitch) {
    Prefetcher ahead =
        later.PrefetcherFor(product.depth, kStreams, product.depth / simd::kDepthPerTick);
    kernel({a, 0, b.data, b.column_stride, product.depth, c, c_pitch, starts_chain}, ahead);
  };
  for (int64_t column = 0; column < share; ++column) {
    constexpr int64_t kStepsAhead = 8;
    simd::Matrix spaced = product.b.From(0, column);
    spaced.column_stride *= share;
    multiply(spaced, spaced.From(kStepsAhead * step, 0), interleaved + column * kStreams,
             interleaved_pitch);
  }
  Prefetcher none;
  for (int64_t row = 0; share > 0 && row < product.rows; ++row) {
    simd::WidenMatrix(
        simd::MatrixOfFloats(interleaved + row * interleaved_pitch, kStreams).Transposed(),
        kStreams, share, sums + row * pitch, share, none);
  }
  for (int64_t next = share * kStreams; next < product.columns; next += kStreams) {
    const int64_t column = std::min(next, product.columns - kStreams);
    multiply(product.b.From(0, column), product.b.From(0, column + kStreams), sums + column, pitch);
  }
  return absl::OkStatus();
}

// For a `b` whose rows are contiguous, as in `x @ w`.
class StreamingRowsStrategy final : public ChainedStrategy {
 public:
  using ChainedStrategy::ChainedStrategy;

 private:
  static const Microkernels::ByRows& KernelsFor(const Product& chain) {
    return simd::BestMicrokernels().in_place(chain.b.dtype).along_rows;
  }

  const char* base_name() const override { return "streaming rows"; }

  bool CanRunChain(const Product& chain) const override {
    return chain.b.interleaved == nullptr && chain.b.column_stride == 1 &&
           chain.columns >= PanelColumns() && KernelsFor(chain)[0] != nullptr;
  }

  // Each group of rows widens `b` again. From three groups on, widening it once into a panel wins.
  bool IsFastForChain(const Product& chain) const override {
    return chain.rows <= 2 * Microkernels::kMaxRows;
  }

  absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                             ChainStart start) const override {
    const int64_t whole = chain.columns / PanelColumns() * PanelColumns();
    if (whole > 0)
      HP_RETURN_IF_ERROR(AlongRows(chain, whole, KernelsFor(chain), sums, pitch, start));
    if (whole == chain.columns) return absl::OkStatus();
    return MultiplyByPanels(chain.ColumnsFrom(whole), sums + whole, pitch, start);
  }
};

// For a `b` whose columns are contiguous, as in `x @ w.T`. It is transposed in registers.
class StreamingColumnsStrategy final : public ChainedStrategy {
 public:
  using ChainedStrategy::ChainedStrategy;

 private:
  static const Microkernels::ByRows& KernelsFor(const Product& chain) {
    return simd::BestMicrokernels().in_place(chain.b.dtype).down_columns;
  }
  // The most rows whose sums fit the registers.
  static int64_t MostRows(const Product& chain) {
    return std::ranges::find(KernelsFor(chain), nullptr) - KernelsFor(chain).begin();
  }
  static int64_t DepthStep(const Product& chain) { return kCacheLineBytes / SizeOf(chain.b.dtype); }

  const char* base_name() const override { return "streaming columns"; }

  bool CanRunChain(const Product& chain) const override {
    return chain.b.interleaved == nullptr && chain.b.row_stride == 1 && chain.columns >= kStreams &&
           chain.depth >= DepthStep(chain) && MostRows(chain) > 0;
  }

  // Each call of the microkernel makes few sums, which may need transposing. That overhead pays off
  // only if K is large enough.
  bool IsFastForChain(const Product& chain) const override {
    return chain.rows <= MostRows(chain) && chain.depth >= 8 * chain.rows;
  }

  absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                             ChainStart start) const override {
    // The last tile may be too narrow for the kernel, and the last chain too short.
    if (!CanRunChain(chain)) return MultiplyByPanels(chain, sums, pitch, start);
    Product part = chain;
    if (start == ChainStart::kFromSums) part.columns -= chain.columns % kStreams;
    for (int64_t row = 0; row < chain.rows; row += part.rows) {
      part.a = chain.a.From(row, 0);
      part.rows = std::min(MostRows(chain), chain.rows - row);
      HP_RETURN_IF_ERROR(DownColumns(part, KernelsFor(chain)[part.rows - 1], DepthStep(chain),
                                     sums + row * pitch, pitch, start));
    }
    if (part.columns == chain.columns) return absl::OkStatus();
    return MultiplyByPanels(chain.ColumnsFrom(part.columns), sums + part.columns, pitch, start);
  }
};

}  // namespace

const Strategy& StreamingRows(Orientation orientation) {
  return InstanceOf<StreamingRowsStrategy>(orientation);
}

const Strategy& StreamingColumns(Orientation orientation) {
  return InstanceOf<StreamingColumnsStrategy>(orientation);
}

}  // namespace halfpipe::cpu
