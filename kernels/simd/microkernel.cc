#include "kernels/simd/microkernel.h"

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
  const auto [a, a_pitch, first_panel, depth, c, c_pitch, starts_chain] = product;
  FloatVector sums[kRows][kVectors];
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = starts_chain ? hn::Zero(d) : hn::LoadU(d, c + row * c_pitch + v * kVectorLanes);
    }
  }
  const float* panel = first_panel;
  int64_t k = 0;
  for (; k + kDepthPerBeat <= depth; k += kDepthPerBeat) {
    ahead.Beat();
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kDepthPerBeat; ++i, panel += kWidth) {
      AddOuterProduct<kRows, kVectors>(a + k + i, a_pitch, panel, sums);
    }
  }
  for (; k < depth; ++k, panel += kWidth) {
    AddOuterProduct<kRows, kVectors>(a + k, a_pitch, panel, sums);
  }
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      hn::StoreU(sums[row][v], d, c + row * c_pitch + v * kVectorLanes);
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

template <int... kI>
constexpr Microkernels ListKernels(std::integer_sequence<int, kI...> /*all*/) {
  constexpr int kRows = Microkernels::kMaxRows;
  Microkernels all{.lanes = kVectorLanes, .max_vectors = kMaxVectors};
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
