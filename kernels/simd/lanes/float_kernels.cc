// Elementwise kernels over float lanes.
#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>

#include "halfpipe/half.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/families.h"
#include "kernels/simd/lanes/variants.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/float_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"
#include "kernels/simd/lanes/vector_pow-inl.h"
#include "kernels/simd/loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

template <Op>
constexpr std::nullptr_t kBodyOf = nullptr;
#define HP_BODY_OF(Id, ...) \
  template <>               \
  constexpr auto kBodyOf<Op::k##Id> = Id;
HP_ROUNDED_OPS(HP_BODY_OF)
HP_FLOAT_OPS(HP_BODY_OF)
#undef HP_BODY_OF

template <Form kForm>
using ElementOf =
    std::tuple_element_t<static_cast<size_t>(kForm), std::tuple<float, float, Half, BFloat16>>;

template <Form kForm>
HWY_INLINE auto Operand(const void* data) {
  const auto* elements = static_cast<const ElementOf<kForm>*>(data);
  if constexpr (kForm == Form::kScalar) {
    return Real(*elements);
  } else {
    return elements;
  }
}

template <Op kOp, Form kOut, Form kA, Form kB, Form kC>
void Kernel(void* out, const void* a, [[maybe_unused]] const void* b,
            [[maybe_unused]] const void* c, int64_t count, const Traffic& traffic) {
  auto* results = static_cast<ElementOf<kOut>*>(out);
  if constexpr (InfoOf(kOp).arity() == 1) {
    MapVectors<kBodyOf<kOp>, InfoOf(kOp).cost>(results, count, traffic, Operand<kA>(a));
  } else if constexpr (InfoOf(kOp).arity() == 2) {
    MapVectors<kBodyOf<kOp>, InfoOf(kOp).cost>(results, count, traffic, Operand<kA>(a),
                                               Operand<kB>(b));
  } else {
    MapVectors<kBodyOf<kOp>, InfoOf(kOp).cost>(results, count, traffic, Operand<kA>(a),
                                               Operand<kB>(b), Operand<kC>(c));
  }
}

constexpr const auto& kList = kVariants</*kInteger=*/false>;

template <size_t... kI>
constexpr std::array<LaneKernel, sizeof...(kI)> ListKernels(std::index_sequence<kI...> /*all*/) {
  return {Kernel<kList[kI].op, kList[kI].out, kList[kI].operands[0], kList[kI].operands[1],
                 kList[kI].operands[2]>...};
}

const LaneKernel* Kernels() {
  static constexpr auto kKernels = ListKernels(std::make_index_sequence<kList.size()>());
  return kKernels.data();
}

template <typename To, typename From>
void ConvertKernel(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count,
                   const Traffic& traffic) {
  MapVectors<Same>(static_cast<To*>(out), count, traffic, static_cast<const From*>(a));
}

LaneKernel LoadKernel(DType dtype) {
  return VisitFloatType(dtype, []<typename T>(T) -> LaneKernel { return ConvertKernel<float, T>; });
}

LaneKernel StoreKernel(DType dtype) {
  return VisitFloatType(dtype, []<typename T>(T) -> LaneKernel { return ConvertKernel<T, float>; });
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(Kernels);
HWY_EXPORT(LoadKernel);
HWY_EXPORT(StoreKernel);

LaneKernel FindFloatKernel(Op op, Form out, std::array<Form, 3> operands) {
  return FindVariant({op, out, operands}, kVariants<false>, HWY_DYNAMIC_DISPATCH(Kernels)());
}

LaneKernel FindFloatLoadKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(LoadKernel)(dtype); }
LaneKernel FindFloatStoreKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(StoreKernel)(dtype); }

}  // namespace halfpipe::simd
#endif
