#include "kernels/simd/conv/window_product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/tensor/interleaving.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/conv/window_product.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/column_block-inl.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

constexpr int64_t kGroup = Interleaving::kRows;
constexpr int kMaxRows = Microkernels::kMaxRows;

HWY_INLINE int64_t FilterOffset(const WindowProduct& product, int64_t filter) {
  const auto index = static_cast<uint64_t>(filter);
  return static_cast<int64_t>(index / kGroup * product.group_pitch + index % kGroup);
}

// The ways to lay a product over registers. A row's factor is broadcast, and a column's is in a
// lane. Row() and Column() locate their first factors, and the steps lead to factor k.
//
// kTapsAtOnce is the unrolling. It lengthens each load's stride, and so the reach of the hardware's
// L1 prefetcher. With fewer than four, filters that stream from L2 are a tenth slower.

struct AcrossFilters {
  static constexpr int kTapsAtOnce = 8;
  const WindowPlace* windows;

  int64_t SumsRow(int64_t row) const { return windows[row].row; }
  const float* Row(const WindowProduct& product, int64_t row) const {
    return product.patch + windows[row].start;
  }
  static int64_t Column(const WindowProduct& product, int64_t column) {
    return FilterOffset(product, column);
  }
  static const float* Columns(const WindowProduct& product) { return product.filters; }
  static int64_t RowStep(const WindowProduct& product, int64_t k) { return product.taps[k]; }
  static int64_t ColumnStep(const WindowProduct& /*product*/, int64_t k) { return k * kGroup; }
};

struct SkippingTaps : AcrossFilters {
  // What is left of a 3 x 3 window, so that each load's stride is constant.
  static constexpr int kTapsAtOnce = 6;

  static int64_t ColumnStep(const WindowProduct& product, int64_t k) {
    return product.filter_taps[k];
  }
};

struct AcrossWindows {
  static constexpr int kTapsAtOnce = 8;
  int64_t first_filter;

  static int64_t SumsRow(int64_t row) { return row; }
  const float* Row(const WindowProduct& product, int64_t row) const {
    return product.filters + FilterOffset(product, first_filter + row);
  }
  static int64_t Column(const WindowProduct& /*product*/, int64_t column) { return column; }
  static const float* Columns(const WindowProduct& product) { return product.patch; }
  static int64_t RowStep(const WindowProduct& /*product*/, int64_t k) { return k * kGroup; }
  static int64_t ColumnStep(const WindowProduct& product, int64_t k) { return product.taps[k]; }
};

// Given an intrinsic in an unrolled loop, GCC moves the sums from register to register, and spills.
HWY_INLINE void AddProduct(FloatVector a, FloatVector b, FloatVector& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

HWY_INLINE void PrefetchTurn(PrefetchStreams& ahead) {
  const std::byte* const first = std::exchange(ahead.data, ahead.data + kCacheLineBytes);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // Another core often holds the lines of a result, and only this takes them from it.
  if (HWY_UNLIKELY(ahead.is_written)) {
    HWY_UNROLL(4)
    for (int i = 0; i < PrefetchStreams::kCount; ++i) {
      asm volatile("prefetchw %a0" : : "p"(first + i * ahead.pitch));
    }
    return;
  }
#endif
  HWY_UNROLL(4)
  for (int i = 0; i < PrefetchStreams::kCount; ++i) {
    __builtin_prefetch(first + i * ahead.pitch, /*rw=*/0, /*locality=*/2);
  }
}

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <class Way, int kRows, int kVectors>
struct Block {
  const float* rows[kRows];
  const float* columns[kVectors];
  FloatVector sums[kRows][kVectors];

  HWY_INLINE void AddTap(const WindowProduct& product, int64_t k) {
    const int64_t row_step = Way::RowStep(product, k);
    const int64_t column_step = Way::ColumnStep(product, k);
    FloatVector lanes[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) lanes[v] = hn::LoadU(FloatTag(), columns[v] + column_step);
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const FloatVector factor = hn::Set(FloatTag(), rows[row][row_step]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) AddProduct(factor, lanes[v], sums[row][v]);
    }
  }

  template <int... kTap>
  HWY_INLINE void AddTaps(const WindowProduct& product, int64_t k,
                          std::integer_sequence<int, kTap...> /*taps*/) {
    (AddTap(product, k + kTap), ...);
  }
};

template <class Way, int kRows, int kVectors>
void SumBlock(const WindowProduct& product, Way way, int64_t first_row, int64_t column,
              const PrefetchStreams& streams) {
  const FloatTag d;
  Block<Way, kRows, kVectors> block;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    block.columns[v] = Way::Columns(product) + Way::Column(product, column) +
                       Way::Column(product, v * kVectorLanes);
  }
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    block.rows[row] = way.Row(product, first_row + row);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) block.sums[row][v] = hn::Zero(d);
  }
  if (!product.starts_chain) {
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const float* from = product.sums + way.SumsRow(first_row + row) * product.pitch + column;
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) block.sums[row][v] = hn::LoadU(d, from + v * kVectorLanes);
    }
  }

  const int64_t depth = product.depth;
  int64_t k = 0;
  PrefetchStreams ahead = streams;
  for (; depth - k >= Way::kTapsAtOnce; k += Way::kTapsAtOnce) {
    if (ahead.turns-- > 0) PrefetchTurn(ahead);
    block.AddTaps(product, k, std::make_integer_sequence<int, Way::kTapsAtOnce>());
  }
  HWY_UNROLL(1)
  for (; k < depth; ++k) block.AddTap(product, k);

  // Compiler barrier. Without it GCC keeps the addresses from the loads above alive, and spills
  // them.
  std::atomic_signal_fence(std::memory_order_acq_rel);
  float* const first = product.sums + column;
  const int64_t pitch = product.pitch;
  const bool clears_zero_sign = product.clears_zero_sign;
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    float* const to = first + way.SumsRow(first_row + row) * pitch;
    if (clears_zero_sign) {
      HWY_UNROLL(4)
      for (FloatVector& sum : block.sums[row]) sum = hn::Add(sum, hn::Zero(d));
    }
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) hn::StoreU(block.sums[row][v], d, to + v * kVectorLanes);
  }
}

// Each line of the patch is loaded once, and meets another row of the filter in each row of sums.
template <int kSide, int kVectors>
struct StackedBlock {
  static constexpr int kRows = WindowStack::kLeastRows;
  FloatVector sums[kRows][kVectors];

  template <int kLine>
  HWY_INLINE void AddLine(const int32_t* taps, const float* filter, const float* line) {
    constexpr int kFirstRow = std::max(kLine - kSide + 1, 0);
    constexpr int kEndRow = std::min(kLine + 1, kRows);
    HWY_UNROLL(7)
    for (int tap = 0; tap < kSide; ++tap) {
      FloatVector lanes[kVectors];
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) {
        lanes[v] = hn::LoadU(FloatTag(), line + taps[tap] + v * kVectorLanes);
      }
      HWY_UNROLL(4)
      for (int row = kFirstRow; row < kEndRow; ++row) {
        const auto factor = hn::Set(FloatTag(), filter[((kLine - row) * kSide + tap) * kGroup]);
        HWY_UNROLL(2)
        for (int v = 0; v < kVectors; ++v) AddProduct(factor, lanes[v], sums[row][v]);
      }
    }
  }

  template <int... kLine>
  HWY_INLINE void Sum(const WindowProduct& product, const float* filter, const float* from,
                      int64_t pitch, float* to, std::integer_sequence<int, kLine...> /*lines*/) {
    const FloatTag d;
    HWY_UNROLL(4)
    for (auto& row : sums) {
      HWY_UNROLL(2)
      for (FloatVector& sum : row) sum = hn::Zero(d);
    }
    (AddLine<kLine>(product.taps, filter, from + kLine * pitch), ...);
    // Adding -0 changes nothing.
    const FloatVector zero = hn::Set(d, product.clears_zero_sign ? 0.0F : -0.0F);
    const int64_t row_floats = product.window_count;
    HWY_UNROLL(4)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) {
        hn::StoreU(hn::Add(sums[row][v], zero), d, to + row * row_floats + v * kVectorLanes);
      }
    }
  }
};

template <int kSide, int kVectors>
HWY_INLINE void SumStackedBlock(const WindowProduct& product, const float* filter,
                                const float* from, int64_t pitch, float* to,
                                PrefetchStreams& ahead) {
  for (int turn = 0; turn < 2 * kVectors && ahead.turns-- > 0; ++turn) PrefetchTurn(ahead);
  StackedBlock<kSide, kVectors> block;
  block.Sum(product, filter, from, pitch, to,
            std::make_integer_sequence<int, WindowStack::kLeastRows + kSide - 1>());
}

// A row's last vector reaches into the next row, so the columns go from right to left. The last
// rows are moved up to overlap those before them.
template <int kSide>
void SumStack(const WindowProduct& product, const float* filter, const WindowStack& stack,
              PrefetchQueue& queue) {
  const int64_t vectors = DivideUp(product.window_count, kVectorLanes);
  for (int64_t next = 0; next < stack.rows; next += WindowStack::kLeastRows) {
    const int64_t row = std::min(next, stack.rows - WindowStack::kLeastRows);
    const float* from = product.patch + row * stack.pitch;
    float* to = product.sums + row * product.window_count;
    PrefetchStreams ahead = queue.Take(2 * vectors);
    int64_t column = (vectors - 2) * kVectorLanes;
    for (; column >= 0; column -= 2 * kVectorLanes) {
      SumStackedBlock<kSide, 2>(product, filter, from + column, stack.pitch, to + column, ahead);
    }
    if (vectors % 2 == 1) SumStackedBlock<kSide, 1>(product, filter, from, stack.pitch, to, ahead);
  }
}

void Transpose(const WindowProduct& product, int64_t windows, float* to, int64_t pitch) {
  const int64_t filters = product.filter_count;
  const int64_t from_pitch = product.pitch;
  const float* from = product.sums;
  for (int64_t window = 0; window < windows; window += kVectorLanes) {
#if HWY_TARGET == HWY_SCALAR
    for (int64_t filter = 0; filter < filters; ++filter) to[filter * pitch + window] = from[filter];
#else
    constexpr int64_t kSide = kSubvector<float>;
    for (int64_t filter = 0; filter < filters; filter += kSide) {
      FloatVector square[kSide];
      HWY_UNROLL(4)
      for (int i = 0; i < kSide; ++i) {
        square[i] = LoadSubvectors(FloatTag(), from + i * from_pitch + filter, kSide * from_pitch);
      }
      TransposeSubvectors<FloatTag, kSide>(FloatTag(), square);
      HWY_UNROLL(4)
      for (int i = 0; i < kSide; ++i) {
        hn::Store(square[i], FloatTag(), to + (filter + i) * pitch + window);
      }
    }
#endif
    from += kVectorLanes * from_pitch;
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
void SumBlocks(const WindowProduct& product, Way way, int64_t rows, int64_t columns,
               PrefetchQueue& ahead) {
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
      kBlocks[(vectors - 1) * kMaxRows + count - 1](product, way, row, column,
                                                    ahead.Take(product.depth / Way::kTapsAtOnce));
      row += count;
    }
  }
}

void FiltersInLanes(const WindowProduct& product, const WindowPlace* windows,
                    PrefetchQueue& ahead) {
  if (product.filter_taps != nullptr) {
    SumBlocks(product, SkippingTaps{{windows}}, product.window_count, product.filter_count, ahead);
  } else {
    SumBlocks(product, AcrossFilters{windows}, product.window_count, product.filter_count, ahead);
  }
}

void StackedInLanes(const WindowProduct& product, int64_t filter, const WindowStack& stack,
                    PrefetchQueue& ahead) {
  const int64_t side = stack.window_side;
  const auto sum = side == 3 ? SumStack<3> : side == 5 ? SumStack<5> : SumStack<7>;
  sum(product, product.filters + FilterOffset(product, filter), stack, ahead);
}

void WindowsInLanes(const WindowProduct& product, int64_t first_filter, PrefetchQueue& ahead) {
  SumBlocks(product, AcrossWindows{first_filter}, product.filter_count, product.window_count,
            ahead);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(FiltersInLanes);
HWY_EXPORT(StackedInLanes);
HWY_EXPORT(Transpose);
HWY_EXPORT(WindowsInLanes);

void SumAcrossFilters(const WindowProduct& product, const WindowPlace* windows,
                      PrefetchQueue& ahead) {
  HWY_DYNAMIC_DISPATCH(FiltersInLanes)(product, windows, ahead);
}

void TransposeSums(const WindowProduct& product, int64_t windows, float* to, int64_t pitch) {
  HWY_DYNAMIC_DISPATCH(Transpose)(product, windows, to, pitch);
}

void SumStackedWindows(const WindowProduct& product, int64_t filter, const WindowStack& stack,
                       PrefetchQueue& ahead) {
  HWY_DYNAMIC_DISPATCH(StackedInLanes)(product, filter, stack, ahead);
}

void SumAcrossWindows(const WindowProduct& product, int64_t first_filter, PrefetchQueue& ahead) {
  HWY_DYNAMIC_DISPATCH(WindowsInLanes)(product, first_filter, ahead);
}

}  // namespace halfpipe::simd
#endif
