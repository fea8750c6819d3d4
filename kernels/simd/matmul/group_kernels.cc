#include "kernels/simd/matmul/group_kernels.h"

#include <algorithm>
#include <utility>

#include "halfpipe/half.h"
#include "kernels/simd/processor.h"
#include "kernels/tensor/interleaving.h"
#include "kernels/tensor/memory.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/matmul/group_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
template <typename T, bool kFewStreams>
constexpr GroupKernels kTable = {};
#else

constexpr int kGroupVectors = Interleaving::kRows / kVectorLanes;

// Each vector of columns takes an accumulator for each row, and a register for `b`. One more holds
// `a`. With one or two rows, memory is all that counts, and each group is a stream of it. A step
// waits for the multiply-adds of the one before, so even with few streams it must read a cache
// line.
template <typename T>
constexpr int GroupsFor(int rows, bool few_streams) {
  constexpr int kFew = sizeof(T) == 1 ? 4 : 2;
  const int fitting = (kRegisters - 1) / ((rows + 1) * kGroupVectors);
  return std::min(fitting, rows > 2 ? 4 : few_streams ? kFew : GroupProduct::kMostGroups);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

template <typename T, int kRows, int kGroups>
HWY_INLINE void AddStep(const float* a, int64_t a_pitch, const std::byte* const (&groups)[kGroups],
                        int64_t offset, FloatVector (&sums)[kRows][kGroups * kGroupVectors]) {
  constexpr int kVectors = kGroups * kGroupVectors;
  FloatVector b[kVectors];
  HWY_UNROLL(8)
  for (int v = 0; v < kVectors; ++v) {
    const auto* step = reinterpret_cast<const T*>(groups[v / kGroupVectors] + offset);
    b[v] = Widen(FloatTag(), step + v % kGroupVectors * kVectorLanes);
  }
  HWY_UNROLL(9)
  for (int row = 0; row < kRows; ++row) {
    const FloatVector factor = hn::Set(FloatTag(), a[row * a_pitch]);
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(factor, b[v], sums[row][v]);
  }
}

template <typename T, int kRows, int kGroups>
void MultiplyGroups(const GroupProduct& product) {
  constexpr int kVectors = kGroups * kGroupVectors;
  constexpr int64_t kStepBytes = Interleaving::kRows * sizeof(T);
  const FloatTag d;
  FloatVector sums[kRows][kVectors];
  HWY_UNROLL(9)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::Zero(d);
  }
  const std::byte* groups[kGroups];
  HWY_UNROLL(8)
  for (int group = 0; group < kGroups; ++group) groups[group] = product.b[group];

  const float* a = product.a;
  const int64_t a_pitch = product.a_pitch;
  const int64_t end = product.depth * kStepBytes;
  // Unrolled, GCC rotates the accumulators among registers, and the moves take vector ports.
  HWY_UNROLL(1)
  for (int64_t offset = 0; offset < end; offset += kStepBytes, ++a) {
    HWY_UNROLL(8)
    for (int group = 0; group < kGroups; ++group) {
      __builtin_prefetch(groups[group] + offset + GroupKernels::AheadBytes(kRows));
    }
    AddStep<T, kRows, kGroups>(a, a_pitch, groups, offset, sums);
  }

  HWY_UNROLL(8)
  for (int v = 0; v < kVectors; ++v) {
    float* to = product.c + product.c_columns[v / kGroupVectors] + v % kGroupVectors * kVectorLanes;
    HWY_UNROLL(9)
    for (int row = 0; row < kRows; ++row, to += product.c_pitch) hn::StoreU(sums[row][v], d, to);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

constexpr int kMostRows =
    std::min((kRegisters - 1) / kGroupVectors - 1, int{GroupKernels::kRowLimit});

template <typename T, bool kFewStreams, int kRows>
constexpr GroupKernels::ForRows KernelsForRows() {
  constexpr int kGroups = GroupsFor<T>(kRows, kFewStreams);
  return {kGroups, MultiplyGroups<T, kRows, kGroups>};
}

template <typename T, bool kFewStreams, int... kRow>
constexpr GroupKernels ListKernels(std::integer_sequence<int, kRow...> /*all*/) {
  return {kMostRows, {KernelsForRows<T, kFewStreams, kRow + 1>()...}};
}

template <typename T, bool kFewStreams>
constexpr GroupKernels kTable =
    ListKernels<T, kFewStreams>(std::make_integer_sequence<int, kMostRows>());
#endif

const GroupKernels* GroupKernelsOf(DType dtype) {
  return VisitFactorType(dtype, []<typename T>(T) {
    return PreferredStreams() == 1 ? &kTable<T, true> : &kTable<T, false>;
  });
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(GroupKernelsOf);

const GroupKernels& BestGroupKernels(DType dtype) {
  return *HWY_DYNAMIC_DISPATCH(GroupKernelsOf)(dtype);
}

}  // namespace halfpipe::simd
#endif
