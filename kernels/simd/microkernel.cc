#include "kernels/simd/microkernel.h"

#include <atomic>
#include <cstdint>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/microkernel.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// With 6 rows, V vectors take 6 V sums, V registers for the panel and one for `a`: 15 of 16
// registers for two vectors, and 29 of 32 for four.
constexpr int kMaxVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <int kRows, int kVectors>
HWY_INLINE void AddOuterProduct(const float* a, int64_t a_pitch, const float* panel,
                                FloatVector (&sums)[kRows][kVectors]) {
  const FloatTag d;
  FloatVector columns[kVectors];
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) columns[v] = hn::Load(d, panel + v * kVectorLanes);
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    const FloatVector factor = hn::Set(d, a[row * a_pitch]);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(factor, columns[v], sums[row][v]);
  }
}

template <int kRows, int kVectors>
void Multiply(const MicroProduct& product, Lookahead& ahead) {
  constexpr int64_t kWidth = kVectors * kVectorLanes;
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
  const float* a = product.a;
  const float* panel = product.panel;
  const float* const a_end = a + product.depth;
  const int64_t a_pitch = product.a_pitch;
  while (!ahead.done() && a_end - a >= kDepthPerBeat) {
    ahead.Beat();
    HWY_UNROLL(8)
    for (int64_t k = 0; k < kDepthPerBeat; ++k, ++a, panel += kWidth) {
      AddOuterProduct<kRows, kVectors>(a, a_pitch, panel, sums);
    }
  }
  HWY_UNROLL(2)
  for (; a < a_end; ++a, panel += kWidth) AddOuterProduct<kRows, kVectors>(a, a_pitch, panel, sums);

  // Or the address of each sum is kept from above, on the stack.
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

void MultiplyLanes(const float* a, const float* b, int64_t depth, float* sums) {
  const FloatTag d;
  FloatVector sum = hn::LoadU(d, sums);
  for (int64_t i = 0; i < depth * kVectorLanes; i += kVectorLanes) {
    sum = hn::MulAdd(hn::LoadU(d, a + i), hn::LoadU(d, b + i), sum);
  }
  hn::StoreU(sum, d, sums);
}

template <int... kI>
constexpr Microkernels ListKernels(std::integer_sequence<int, kI...> /*all*/) {
  constexpr int kRows = Microkernels::kMaxRows;
  Microkernels all{
      .lanes = kVectorLanes, .max_vectors = kMaxVectors, .multiply_lanes = MultiplyLanes};
  ((all.kernels[kI / kRows][kI % kRows] = Multiply<kI % kRows + 1, kI / kRows + 1>), ...);
  return all;
}

const Microkernels* Kernels() {
  static constexpr Microkernels kKernels =
      ListKernels(std::make_integer_sequence<int, kMaxVectors * Microkernels::kMaxRows>());
  return &kKernels;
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
