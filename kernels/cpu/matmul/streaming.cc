// Memory is the limit here, so `b` is read once, 16 rows or columns side by side, and widened in
// registers. Prefetches run ahead of that in the order that memory likes best.
#include "kernels/cpu/matmul/streaming.h"

#include <algorithm>

#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/row_groups.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/processor.h"

namespace halfpipe::cpu {
namespace {

using simd::Microkernels;
using simd::Prefetcher;

constexpr int64_t kRuns = Microkernels::kColumnsInPlace;

// Each run is a row of `b`.
absl::StatusOr<int64_t> AlongRows(const Product& product, const Microkernels::ByRows& kernels,
                                  float* sums, int64_t pitch) {
  const RowGroups groups(product.rows);
  // With more sums, loading and storing them less often is worth more runs.
  const int64_t runs = kRuns * groups.size();
  const int64_t width = PanelColumns();
  const int64_t columns = product.columns / width * width;
  const int64_t a_pitch = OddLinesOf(product.depth);
  HP_ASSIGN_OR_RETURN(float* a, PackingRoom(product.rows * a_pitch));
  Prefetcher none;
  simd::WidenMatrix(product.a, product.rows, product.depth, a, a_pitch, none);
  for (int64_t start = 0; start < product.depth; start += runs) {
    simd::MicroProduct whole{.a = a + start,
                             .a_pitch = a_pitch,
                             .b_pitch = product.b.row_stride,
                             .depth = std::min(runs, product.depth - start),
                             .c_pitch = pitch,
                             .starts_chain = start == 0};
    const int64_t ticks = columns / width * groups.size() * runs / simd::kDepthPerTick;
    const int64_t next = start + whole.depth;
    Prefetcher ahead =
        product.b.From(next, 0).PrefetcherFor(std::min(runs, product.depth - next), columns, ticks);
    for (int64_t column = 0; column < columns; column += width) {
      whole.b = product.b.From(start, column).data;
      whole.c = sums + column;
      groups.ForEach(whole, [&](const simd::MicroProduct& part, int64_t rows) {
        kernels[rows - 1](part, ahead);
      });
    }
  }
  return columns;
}

// In the order that Microkernels::InPlace::down_columns asks for.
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

// Where memory likes many runs, each is a 16th of the columns, one after the other, so that even
// short columns make long runs. Their sums come mixed. Otherwise 16 neighbours go together.
absl::StatusOr<int64_t> DownColumns(const Product& product, Microkernels::Kernel kernel,
                                    int64_t step, float* sums, int64_t pitch) {
  const int64_t run = simd::PreferredStreams() > 1 ? product.columns / kRuns : 0;
  const int64_t a_floats = product.rows * RoundUp(product.depth, step);
  const int64_t mixed_pitch = OddLinesOf(run * kRuns);
  HP_ASSIGN_OR_RETURN(float* a, PackingRoom(a_floats + product.rows * mixed_pitch));
  float* mixed = a + a_floats;
  PackSteps(product, step, a);

  const auto multiply = [&](const simd::Matrix& b, const simd::Matrix& later, float* c,
                            int64_t c_pitch) {
    Prefetcher ahead =
        later.PrefetcherFor(product.depth, kRuns, product.depth / simd::kDepthPerTick);
    kernel({a, 0, b.data, b.column_stride, product.depth, c, c_pitch, /*starts_chain=*/true},
           ahead);
  };
  for (int64_t column = 0; column < run; ++column) {
    constexpr int64_t kStepsAhead = 8;
    simd::Matrix spaced = product.b.From(0, column);
    spaced.column_stride *= run;
    multiply(spaced, spaced.From(kStepsAhead * step, 0), mixed + column * kRuns, mixed_pitch);
  }
  Prefetcher none;
  for (int64_t row = 0; run > 0 && row < product.rows; ++row) {
    simd::WidenMatrix(simd::MatrixOfFloats(mixed + row * mixed_pitch, kRuns).Transposed(), kRuns,
                      run, sums + row * pitch, run, none);
  }
  for (int64_t next = run * kRuns; next < product.columns; next += kRuns) {
    const int64_t column = std::min(next, product.columns - kRuns);
    multiply(product.b.From(0, column), product.b.From(0, column + kRuns), sums + column, pitch);
  }
  return product.columns;
}

}  // namespace

absl::StatusOr<int64_t> MultiplyInPlace(const Product& product, float* sums, int64_t pitch) {
  const auto& [along_rows, down_columns] = simd::BestMicrokernels().in_place(product.b.dtype);
  // With more rows than these, widening `b` once into a panel is the quicker way.
  if (product.b.column_stride == 1 && product.rows <= 2 * std::ssize(along_rows) &&
      product.columns >= PanelColumns() && along_rows[0] != nullptr) {
    return AlongRows(product, along_rows, sums, pitch);
  }
  if (product.b.row_stride != 1 || product.rows > std::ssize(down_columns)) return 0;
  const Microkernels::Kernel kernel = down_columns[product.rows - 1];
  const int64_t step = kCacheLineBytes / SizeOf(product.b.dtype);
  // The kernel makes few sums a call, which may need sorting, and only some depth repays that.
  const bool pays = product.columns >= kRuns && product.depth >= std::max(step, 8 * product.rows);
  if (kernel == nullptr || !pays) return 0;
  return DownColumns(product, kernel, step, sums, pitch);
}

}  // namespace halfpipe::cpu
