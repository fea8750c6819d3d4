#include "kernels/simd/conv/window_product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/tensor/interleaving.h"
#include "kernels/tensor/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/conv/window_product.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

constexpr int64_t kGroup = Interleaving::kRows;
constexpr int kMaxRows = Microkernels::kMaxRows;
// Unrolling lengthens each load's stride, and so the reach of the hardware's L1 prefetcher. With
// fewer than four, filters that stream from L2 are a tenth slower.
constexpr int64_t kTapsAtOnce = 8;

HWY_INLINE int64_t FilterOffset(const WindowProduct& product, int64_t filter) {
  const auto index = static_cast<uint64_t>(filter);
  return static_cast<int64_t>(index / kGroup * product.group_pitch + index % kGroup);
}

// The two ways to lay a product over registers. A row's factor is broadcast, and a column's is in a
// lane. Row() and Column() locate their first factors, and the steps lead to factor k.

struct AcrossFilters {
  const int32_t* starts;
  NextFilters next;
  int64_t prefetch_step;  // in bytes, for every kTapsAtOnce

  const float* Row(const WindowProduct& product, int64_t row) const {
    return product.patch + starts[row];
  }
  static int64_t Column(const WindowProduct& product, int64_t column) {
    return FilterOffset(product, column);
  }
  static const float* Columns(const WindowProduct& product) { return product.filters; }
  static int64_t RowStep(int64_t /*k*/, int64_t tap) { return tap; }
  static int64_t ColumnStep(int64_t k, int64_t /*tap*/) { return k * kGroup; }

  // A Prefetcher's bookkeeping would cost a tenth of the time where windows are few.
  bool prefetches() const { return next.bytes > 0; }
  template <int kVectors>
  HWY_INLINE void Prefetch() {
    constexpr int kGroups = DivideUp(kVectors * kVectorLanes, kGroup);
    HWY_UNROLL(4)
    for (int group = 0; group < kGroups; ++group) {
      __builtin_prefetch(next.data + group * next.pitch, /*rw=*/0, /*locality=*/2);
    }
    next.data += prefetch_step;
    next.bytes -= prefetch_step;
  }
};

struct AcrossWindows {
  int64_t first_filter;

  const float* Row(const WindowProduct& product, int64_t row) const {
    return product.filters + FilterOffset(product, first_filter + row);
  }
  static int64_t Column(const WindowProduct& /*product*/, int64_t column) { return column; }
  static const float* Columns(const WindowProduct& product) { return product.patch; }
  static int64_t RowStep(int64_t k, int64_t /*tap*/) { return k * kGroup; }
  static int64_t ColumnStep(int64_t /*k*/, int64_t tap) { return tap; }
  static bool prefetches() { return false; }
  template <int kVectors>
  static void Prefetch() {}
};

// Given an intrinsic in an unrolled loop, GCC moves the sums from register to register, and spills.
HWY_INLINE void AddProduct(FloatVector a, FloatVector b, FloatVector& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <class Way, int kRows, int kVectors>
HWY_INLINE void AddTap(const WindowProduct& product, const float* const (&rows)[kRows],
                       const float* columns, int64_t k, FloatVector (&sums)[kRows][kVectors]) {
  const int64_t tap = product.taps[k];
  FloatVector lanes[kVectors];
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    lanes[v] = hn::LoadU(
        FloatTag(), columns + Way::ColumnStep(k, tap) + Way::Column(product, v * kVectorLanes));
  }
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    const FloatVector factor = hn::Set(FloatTag(), rows[row][Way::RowStep(k, tap)]);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) AddProduct(factor, lanes[v], sums[row][v]);
  }
}

template <class Way, int kRows, int kVectors, int... kTap>
HWY_INLINE void AddTaps(const WindowProduct& product, const float* const (&rows)[kRows],
                        const float* columns, int64_t k, FloatVector (&sums)[kRows][kVectors],
                        std::integer_sequence<int, kTap...> /*taps*/) {
  (AddTap<Way>(product, rows, columns, k + kTap, sums), ...);
}

template <class Way, int kRows, int kVectors>
void SumBlock(const WindowProduct& product, Way& way, int64_t first_row, int64_t column) {
  const FloatTag d;
  const float* rows[kRows];
  FloatVector sums[kRows][kVectors];
  const float* from = product.sums + first_row * product.pitch + column;
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row, from += product.pitch) {
    rows[row] = way.Row(product, first_row + row);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = product.starts_chain ? hn::Zero(d) : hn::LoadU(d, from + v * kVectorLanes);
    }
  }
  const float* columns = Way::Columns(product) + Way::Column(product, column);
  const int64_t depth = product.depth;
  int64_t k = 0;
  Way own = way;
  for (; depth - k >= kTapsAtOnce; k += kTapsAtOnce) {
    if (own.prefetches()) own.template Prefetch<kVectors>();
    AddTaps<Way>(product, rows, columns, k, sums, std::make_integer_sequence<int, kTapsAtOnce>());
  }
  way = own;
  HWY_UNROLL(1)
  for (; k < depth; ++k) AddTap<Way>(product, rows, columns, k, sums);

  // Compiler barrier. Without it GCC keeps the addresses from the loads above alive, and spills
  // them.
  std::atomic_signal_fence(std::memory_order_acq_rel);
  const int64_t pitch = product.pitch;
  float* to = product.sums + first_row * pitch + column;
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row, to += pitch) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[row][v], d, to + v * kVectorLanes);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

// Indexed by (vectors - 1) * kMaxRows + rows - 1.
template <class Way, int... kIndex>
constexpr auto ListBlocks(std::integer_sequence<int, kIndex...> /*all*/) {
  return std::array{SumBlock<Way, kIndex % kMaxRows + 1, kIndex / kMaxRows + 1>...};
}

// Rows are divided evenly, so that no block has too few sums to hide a multiply-add's latency.
template <class Way>
void SumBlocks(const WindowProduct& product, Way way, int64_t rows, int64_t columns) {
  static constexpr auto kBlocks =
      ListBlocks<Way>(std::make_integer_sequence<int, kMaxRows * kMaxVectors>());
  const int64_t parts = DivideUp(rows, kMaxRows);
  const int64_t least = parts == 1 ? rows : rows / parts;
  const int64_t spare = rows - least * parts;
  for (int64_t column = 0; column < columns; column += kMaxVectors * kVectorLanes) {
    const int64_t vectors =
        std::min<int64_t>(DivideUp(columns - column, kVectorLanes), kMaxVectors);
    for (int64_t part = 0, row = 0; part < parts; ++part) {
      const int64_t count = least + (part < spare ? 1 : 0);
      kBlocks[(vectors - 1) * kMaxRows + count - 1](product, way, row, column);
      row += count;
    }
  }
}

void FiltersInLanes(const WindowProduct& product, const int32_t* starts, NextFilters next) {
  const int64_t turns = DivideUp(product.window_count, kMaxRows) * (product.depth / kTapsAtOnce);
  const int64_t step =
      std::clamp(DivideUp(next.bytes, turns + 1), kCacheLineBytes / 2, kCacheLineBytes);
  SumBlocks(product, AcrossFilters{starts, next, step}, product.window_count, product.filter_count);
}

void WindowsInLanes(const WindowProduct& product, int64_t first_filter) {
  SumBlocks(product, AcrossWindows{first_filter}, product.filter_count, product.window_count);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(FiltersInLanes);
HWY_EXPORT(WindowsInLanes);

void SumAcrossFilters(const WindowProduct& product, const int32_t* starts, NextFilters next) {
  HWY_DYNAMIC_DISPATCH(FiltersInLanes)(product, starts, next);
}

void SumAcrossWindows(const WindowProduct& product, int64_t first_filter) {
  HWY_DYNAMIC_DISPATCH(WindowsInLanes)(product, first_filter);
}

}  // namespace halfpipe::simd
#endif
