#include "kernels/simd/matmul/microkernel.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "halfpipe/half.h"
#include "kernels/simd/processor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/matmul/microkernel.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/column_block-inl.h"
#include "kernels/simd/matmul/pair_emulation-inl.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"
#include "kernels/tensor/interleaving.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// The multiply-add for each format of a packed 32-bit word: one f32, or a pair of bf16.

struct Floats {
  static HWY_INLINE FloatVector MulAdd(FloatVector a, FloatVector b, FloatVector sum) {
    return hn::MulAdd(a, b, sum);
  }
};

#if HWY_TARGET <= HWY_AVX3
// Highway has no target with this extension.
#define HP_WITH_BF16 gnu::target(HWY_TARGET_STR_AVX3 ",avx512bf16")

struct Pairs {
  [[HP_WITH_BF16]] static FloatVector MulAdd(const FloatVector& a, const FloatVector& b,
                                             const FloatVector& sum) {
    return {_mm512_dpbf16_ps(sum.raw, reinterpret_cast<__m512bh>(a.raw),
                             reinterpret_cast<__m512bh>(b.raw))};
  }
};
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <int kRows, int kVectors, class Words = Floats>
HWY_INLINE void AddOuterProduct(const float* a, int64_t a_pitch, const FloatVector (&b)[kVectors],
                                FloatVector (&sums)[kRows][kVectors]) {
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    const FloatVector factor = hn::Set(FloatTag(), a[row * a_pitch]);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Words::MulAdd(factor, b[v], sums[row][v]);
  }
}

template <typename T, int kRows, int kVectors, class Words = Floats>
HWY_INLINE void AddRow(const float* a, int64_t a_pitch, const T* row,
                       FloatVector (&sums)[kRows][kVectors]) {
  FloatVector b[kVectors];
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) b[v] = Widen(FloatTag(), row + v * kVectorLanes);
  AddOuterProduct<kRows, kVectors, Words>(a, a_pitch, b, sums);
}

// OnPanel, AlongRows, Packing and DownColumns are the loops over K, one for each layout of
// `b`.

template <class Words>
struct OnPanel {
  template <int kRows, int kVectors>
  static HWY_INLINE void Add(const MicroProduct& product, Prefetcher& ahead,
                             FloatVector (&sums)[kRows][kVectors]) {
    constexpr int64_t kWidth = kVectors * kVectorLanes;
    const float* a = product.a;
    const auto* b = static_cast<const float*>(product.b);
    const float* const a_end = a + product.depth;
    const int64_t a_pitch = product.a_pitch;
    while (!ahead.done() && a_end - a >= kDepthPerTick) {
      ahead.Tick();
      HWY_UNROLL(8)
      for (int64_t k = 0; k < kDepthPerTick; ++k, ++a, b += kWidth) {
        AddRow<float, kRows, kVectors, Words>(a, a_pitch, b, sums);
      }
    }
    HWY_UNROLL(2)
    for (; a < a_end; ++a, b += kWidth) AddRow<float, kRows, kVectors, Words>(a, a_pitch, b, sums);
  }
};

template <typename T>
struct AlongRows {
  template <int kRows, int kVectors>
  static HWY_INLINE void Add(const MicroProduct& product, Prefetcher& ahead,
                             FloatVector (&sums)[kRows][kVectors]) {
    const auto* b = static_cast<const T*>(product.b);
    for (int64_t k = 0; k < product.depth; ++k, b += product.b_pitch) {
      if (k % kDepthPerTick == 0) ahead.Tick();
      AddRow<T, kRows, kVectors>(product.a + k, product.a_pitch, b, sums);
    }
  }
};

template <typename T>
struct Packing {
  template <int kRows, int kVectors>
  static HWY_INLINE void Add(const MicroProduct& product, Prefetcher& ahead,
                             FloatVector (&sums)[kRows][kVectors]) {
    constexpr int64_t kGroup = Interleaving::kRows;
    const float* a = product.a;
    const auto* from = static_cast<const T*>(product.b);
    float* to = product.panel;
    const int64_t a_pitch = product.a_pitch;
    const int64_t b_pitch = product.b_pitch;
    const int64_t group_pitch = product.group_pitch;
    for (int64_t left = product.depth; left > 0; left -= kDepthPerTick) {
      ahead.Tick();
      const float* const a_end = a + std::min(left, kDepthPerTick);
      HWY_UNROLL(1)
      for (; a < a_end; ++a, from += b_pitch) {
        FloatVector b[kVectors];
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v, to += kVectorLanes) {
          const int64_t column = v * kVectorLanes;
          b[v] = Widen(FloatTag(), from + column / kGroup * group_pitch + column % kGroup);
          hn::Store(b[v], FloatTag(), to);
        }
        AddOuterProduct<kRows, kVectors>(a, a_pitch, b, sums);
      }
    }
  }
};

#if HWY_TARGET != HWY_SCALAR
template <typename T>
struct DownColumns {
  static constexpr int64_t kStep = kCacheLineBytes / sizeof(T);
  static constexpr int64_t kColumns = Microkernels::kColumnsInPlace;
  using Block = ColumnBlock<T, kStep, kColumns>;

  template <int kRows, int kVectors>
  static HWY_INLINE void AddRowOf(const Block& block, int64_t first, int64_t i, const float* a,
                                  FloatVector (&sums)[kRows][kVectors]) {
    FloatVector b[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) b[v] = block.Row(FloatTag(), first, i, v * kVectorLanes);
    AddOuterProduct<kRows, kVectors>(a + first + i, kStep, b, sums);
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void Add(const MicroProduct& product, Prefetcher& ahead,
                             FloatVector (&sums)[kRows][kVectors]) {
    const float* a = product.a;
    const auto* b = static_cast<const T*>(product.b);
    const int64_t pitch = product.b_pitch;
    Block block;
    int64_t left = product.depth;
    for (; left >= kStep; left -= kStep, a += kRows * kStep, b += kStep) {
      block.Read(b, pitch);
      HWY_UNROLL(1)
      for (int64_t first = 0; first < kStep; first += Block::kSide) {
        if (first % kDepthPerTick == 0) ahead.Tick();
        if constexpr (Block::kSide > kDepthPerTick) ahead.Tick();
        HWY_UNROLL(8)
        for (int64_t i = 0; i < Block::kSide; ++i) {
          AddRowOf<kRows, kVectors>(block, first, i, a, sums);
        }
      }
    }
    if (left == 0) return;
    block.Read(b + left - kStep, pitch);
    for (int64_t k = kStep - left; k < kStep; ++k) {
      AddRowOf<kRows, kVectors>(block, k - k % Block::kSide, k % Block::kSide, a, sums);
    }
  }
};
#endif

template <class Way, int kRows, int kVectors>
HWY_INLINE void Multiply(const MicroProduct& product, Prefetcher& ahead) {
  const FloatTag d;
  FloatVector sums[kRows][kVectors];
  const float* from = product.c;
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row, from += product.c_pitch) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = product.starts_chain ? hn::Zero(d) : hn::LoadU(d, from + v * kVectorLanes);
    }
  }
  Way::template Add<kRows, kVectors>(product, ahead, sums);

  // Compiler barrier. Without it GCC keeps the addresses from the loads above alive, and spills
  // them.
  std::atomic_signal_fence(std::memory_order_acq_rel);
  float* to = product.c;
  const int64_t c_pitch = product.c_pitch;
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row, to += c_pitch) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[row][v], d, to + v * kVectorLanes);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

void MultiplyLanes(const float* a, int64_t a_step, const float* b, int64_t b_step, int64_t depth,
                   float* sums) {
  const FloatTag d;
  FloatVector sum = hn::LoadU(d, sums);
  for (int64_t i = 0; i < depth * kVectorLanes; i += kVectorLanes) {
    sum = hn::MulAdd(hn::LoadU(d, a + i * a_step), hn::LoadU(d, b + i * b_step), sum);
  }
  hn::StoreU(sum, d, sums);
}

template <class Way, int kRows, int kVectors>
constexpr Microkernels::Kernel kKernel = Multiply<Way, kRows, kVectors>;

struct EmulatedPairs;
template <int kRows, int kVectors>
constexpr Microkernels::Kernel kKernel<EmulatedPairs, kRows, kVectors> =
    MultiplyEmulatedPairs<kRows, kVectors>;

#if HWY_TARGET <= HWY_AVX3
template <int kRows, int kVectors>
[[HP_WITH_BF16, gnu::flatten]] void MultiplyPairs(const MicroProduct& product, Prefetcher& ahead) {
  Multiply<OnPanel<Pairs>, kRows, kVectors>(product, ahead);
}

template <int kRows, int kVectors>
constexpr Microkernels::Kernel kKernel<OnPanel<Pairs>, kRows, kVectors> =
    MultiplyPairs<kRows, kVectors>;
#endif

template <int kCount>
constexpr auto kBelow = std::make_integer_sequence<int, kCount>();

template <class Way, int kVectors, int... kRow>
constexpr Microkernels::ByRows ListByRows(std::integer_sequence<int, kRow...> /*all*/) {
  return {kKernel<Way, kRow + 1, kVectors>...};
}

template <typename T>
constexpr Microkernels::InPlace ListInPlace() {
  // Without SIMD a product is never bound by memory, so reading `b` in place gains nothing.
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  return {};
#else
  constexpr int kRows = Microkernels::kMaxRows;
  constexpr int kVectors = Microkernels::kColumnsInPlace / kVectorLanes;
  return {
      ListByRows<AlongRows<T>, kMaxVectors>(kBelow<kRows>),
      ListByRows<DownColumns<T>, kVectors>(kBelow<std::min(kRows, kRows * kMaxVectors / kVectors)>),
      {nullptr, nullptr, nullptr, kKernel<Packing<T>, 4, kMaxVectors>,
       kKernel<Packing<T>, 5, kMaxVectors>, kKernel<Packing<T>, 6, kMaxVectors>}};
#endif
}

template <class Way, int... kVector>
constexpr Microkernels::ByVectors ListByVectors(std::integer_sequence<int, kVector...> /*all*/) {
  return {ListByRows<Way, kVector + 1>(kBelow<Microkernels::kMaxRows>)...};
}

Microkernels::ByVectors ListOnPairs() {
#if HWY_TARGET <= HWY_AVX3
  if (HasBf16Dot()) return ListByVectors<OnPanel<Pairs>>(kBelow<kMaxVectors>);
#endif
  return ListByVectors<EmulatedPairs>(kBelow<kMaxVectors>);
}

const Microkernels* Kernels() {
  static const Microkernels kernels = {
      .lanes = kVectorLanes,
      .max_vectors = kMaxVectors,
      .on_panel = ListByVectors<OnPanel<Floats>>(kBelow<kMaxVectors>),
      .on_pairs = ListOnPairs(),
      .pairs_are_faster = HWY_TARGET <= HWY_AVX3 && PairsAreQuicker(),
      .f16 = ListInPlace<Half>(),
      .bf16 = ListInPlace<BFloat16>(),
      .f32 = ListInPlace<float>(),
      .u8 = ListInPlace<uint8_t>(),
      .i8 = ListInPlace<int8_t>(),
      .multiply_lanes = MultiplyLanes};
  return &kernels;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(Kernels);

const Microkernels& BestMicrokernels() { return *HWY_DYNAMIC_DISPATCH(Kernels)(); }

}  // namespace halfpipe::simd
#endif
