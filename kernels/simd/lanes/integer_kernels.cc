// Kernels that touch integers or bool bytes. They are plain loops over the scalar bodies, which
// the compiler vectorizes for each target.
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>

#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/families.h"
#include "kernels/simd/lanes/variants.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/integer_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

using bodies::Integer;

// Elements move through memcpy because a result may overwrite an operand of another type.
template <typename T>
HWY_INLINE T Read(const void* array, int64_t i) {
  T element;
  std::memcpy(&element, static_cast<const T*>(array) + i, sizeof(T));
  return element;
}

template <typename T>
HWY_INLINE void Write(void* array, int64_t i, T element) {
  std::memcpy(static_cast<T*>(array) + i, &element, sizeof(T));
}

template <typename T, Form kForm>
class Operand {
 public:
  HWY_INLINE explicit Operand(const void* data)
      : data_(data), scalar_(kForm == Form::kScalar ? Read<T>(data, 0) : T{}) {}
  HWY_INLINE T operator[](int64_t i) const {
    return kForm == Form::kScalar ? scalar_ : Read<T>(data_, i);
  }
  HWY_INLINE bool IsOutrunBy(const void* out, size_t element_bytes) const {
    return element_bytes > sizeof(T) && out == data_;
  }

 private:
  const void* data_;
  T scalar_;
};

template <auto kBody, typename... Operands>
HWY_INLINE void MapElements(void* out, int64_t count, Operands... operands) {
  using Result = decltype(kBody(operands[0]...));
  // When a wider result overwrites its operand in place, a forward loop would destroy elements that
  // it has yet to read, so this one runs backward.
  if ((operands.IsOutrunBy(out, sizeof(Result)) || ...)) {
    for (int64_t i = count - 1; i >= 0; --i) Write(out, i, kBody(operands[i]...));
  } else {
    for (int64_t i = 0; i < count; ++i) Write(out, i, kBody(operands[i]...));
  }
}

template <typename Result, typename... Operands>
std::tuple<Operands...> OperandsOf(Result (*body)(Operands...));

template <auto kBody, Form kA = Form::kLanes, Form kB = Form::kLanes, Form kC = Form::kLanes>
void Kernel(void* out, const void* a, [[maybe_unused]] const void* b,
            [[maybe_unused]] const void* c, int64_t count) {
  using Types = decltype(OperandsOf(kBody));
  const Operand<std::tuple_element_t<0, Types>, kA> first(a);
  if constexpr (std::tuple_size_v<Types> == 1) {
    MapElements<kBody>(out, count, first);
  } else {
    const Operand<std::tuple_element_t<1, Types>, kB> second(b);
    if constexpr (std::tuple_size_v<Types> == 2) {
      MapElements<kBody>(out, count, first, second);
    } else {
      const Operand<std::tuple_element_t<2, Types>, kC> third(c);
      MapElements<kBody>(out, count, first, second, third);
    }
  }
}

template <Op>
constexpr std::nullptr_t kBodyOf = nullptr;
#define HP_BODY_OF(Id, ...) \
  template <>               \
  constexpr auto kBodyOf<Op::k##Id> = bodies::Id;
HP_INTEGER_OPS(HP_BODY_OF)
#undef HP_BODY_OF

constexpr const auto& kList = kVariants</*kInteger=*/true>;

template <size_t... kI>
constexpr std::array<LaneKernel, sizeof...(kI)> ListKernels(std::index_sequence<kI...> /*all*/) {
  return {Kernel<kBodyOf<kList[kI].op>, kList[kI].operands[0], kList[kI].operands[1],
                 kList[kI].operands[2]>...};
}

const LaneKernel* Kernels() {
  static constexpr auto kKernels = ListKernels(std::make_index_sequence<kList.size()>());
  return kKernels.data();
}

template <typename To, typename From>
HWY_INLINE To Cast(From x) {
  return static_cast<To>(x);
}

template <typename To, typename From>
HWY_INLINE To IsTrue(From x) {
  return static_cast<To>(x != 0 ? 1 : 0);
}

// The kernels between elements of one type and lanes.
struct Conversions {
  LaneKernel load = nullptr;
  LaneKernel store = nullptr;
};

Conversions ConversionsOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return {Kernel<IsTrue<float, uint8_t>>, Kernel<IsTrue<uint8_t, float>>};
    case DType::kI32:
      return {Kernel<Cast<Integer, int32_t>>, Kernel<Cast<int32_t, Integer>>};
    case DType::kI64:
      return {Kernel<Cast<Integer, Integer>>, Kernel<Cast<Integer, Integer>>};
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      break;
  }
  return {};
}

LaneKernel LoadKernel(DType dtype) { return ConversionsOf(dtype).load; }
LaneKernel StoreKernel(DType dtype) { return ConversionsOf(dtype).store; }

template <auto kCombine>
void ReduceRows(void* out, const void* lanes, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto* elements = static_cast<const int64_t*>(lanes) + row * length;
    Integer total = elements[0];
    for (int64_t i = 1; i < length; ++i) total = kCombine(total, elements[i]);
    Write(out, row, total);
  }
}

ReduceKernel RowKernel(Op op) {
  if (op == Op::kIntAdd) return ReduceRows<bodies::IntAdd>;
  if (op == Op::kIntMaximum) return ReduceRows<bodies::IntMaximum>;
  return op == Op::kIntMinimum ? ReduceRows<bodies::IntMinimum> : nullptr;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(Kernels);
HWY_EXPORT(LoadKernel);
HWY_EXPORT(StoreKernel);
HWY_EXPORT(RowKernel);

LaneKernel FindIntegerKernel(Op op, Form out, std::array<Form, 3> operands) {
  return FindVariant({op, out, operands}, kVariants<true>, HWY_DYNAMIC_DISPATCH(Kernels)());
}

LaneKernel FindIntegerLoadKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(LoadKernel)(dtype); }
LaneKernel FindIntegerStoreKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(StoreKernel)(dtype); }
ReduceKernel FindIntegerReduceKernel(Op op) { return HWY_DYNAMIC_DISPATCH(RowKernel)(op); }

}  // namespace halfpipe::simd
#endif
