// Kernels that touch integers or bool bytes. They are plain loops over the scalar bodies, which
// the compiler vectorizes for each target.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/families.h"
#include "kernels/simd/lanes/variants.h"
#include "kernels/tensor/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/integer_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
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

// The type of an element in `kForm`, for a body that takes or gives a `Lane`.
template <Form kForm, typename Lane>
using Element = std::conditional_t<kForm == Form::kI32, int32_t, Lane>;

template <typename Lane, Form kForm, bool kIsNarrow>
class Operand {
 public:
  HWY_INLINE explicit Operand(const void* data)
      : data_(data),
        scalar_(static_cast<Scalar>(kForm == Form::kScalar ? Read<Lane>(data, 0) : 0)) {}
  HWY_INLINE Lane operator[](int64_t i) const {
    return kForm == Form::kScalar ? scalar_ : Read<Element<kForm, Lane>>(data_, i);
  }

 private:
  using Scalar = std::conditional_t<kIsNarrow && std::is_same_v<Lane, Integer>, int32_t, Lane>;

  const void* data_;
  Scalar scalar_;
};

template <auto kA, auto kB>
constexpr bool kIsSame = false;
template <auto kA>
constexpr bool kIsSame<kA, kA> = true;

// No instruction set divides vectors of integers. But the quotient of small enough ones, taken in
// f64, cannot round across a whole number.
HWY_INLINE bool IsSmall(Integer x) { return x > -(Integer{1} << 51) && x < Integer{1} << 51; }
HWY_INLINE double SmallQuotient(double a, double b) { return b == 0 ? 0 : std::floor(a / b); }
HWY_INLINE double SmallRemainder(double a, double b) {
  return b == 0 ? 0 : a - b * std::floor(a / b);
}

// Returns false, and writes nothing, unless all the operands are small.
template <auto kSmallBody, typename Result, typename A, typename B>
HWY_INLINE bool DivideSmall(std::byte* to, int64_t first, int64_t size, A a, B b) {
  int large = 0;
#pragma omp simd reduction(| : large)
  for (int64_t i = first; i < first + size; ++i) large |= IsSmall(a[i]) && IsSmall(b[i]) ? 0 : 1;
  if (large != 0) return false;
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    const double result =
        kSmallBody(static_cast<double>(a[first + i]), static_cast<double>(b[first + i]));
    Write(to, i, static_cast<Result>(static_cast<Integer>(result)));
  }
  return true;
}

template <auto kBody, typename Result, typename... Operands>
HWY_INLINE void MapChunk(std::byte* to, int64_t first, int64_t size, Operands... operands) {
  if constexpr (kIsSame<kBody, bodies::IntFloorDivide>) {
    if (DivideSmall<SmallQuotient, Result>(to, first, size, operands...)) return;
  } else if constexpr (kIsSame<kBody, bodies::IntRemainder>) {
    if (DivideSmall<SmallRemainder, Result>(to, first, size, operands...)) return;
  }
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    Write(to, i, static_cast<Result>(kBody(operands[first + i]...)));
  }
}

// Where the operands and the result are i32, the compiler narrows the body's arithmetic to match.
template <auto kBody, Form kOut, typename... Operands>
HWY_INLINE void MapElements(void* out, int64_t count, const Traffic& traffic,
                            Operands... operands) {
  using Result = Element<kOut, decltype(kBody(operands[0]...))>;
  constexpr int64_t kResultBytes = sizeof(Result);
  // The loop stops after each chunk to prefetch, and to send a non-temporal result on its way.
  constexpr int64_t kChunk = std::min<int64_t>(256, 512 / kResultBytes);
  alignas(kCacheLineBytes) std::array<std::byte, kChunk * kResultBytes> staged;
  PacedPrefetch ahead(traffic.prefetch, DivideUp(count, kChunk));
  for (int64_t first = 0; first < count; first += kChunk) {
    ahead.Tick();
    const int64_t size = std::min(kChunk, count - first);
    std::byte* const home = static_cast<std::byte*>(out) + first * kResultBytes;
    std::byte* const to = traffic.non_temporal ? staged.data() : home;
    MapChunk<kBody, Result>(to, first, size, operands...);
    const hn::CappedTag<uint8_t, kCacheLineBytes> d;
    for (int64_t i = 0; to != home && i < size * kResultBytes; i += hn::MaxLanes(d)) {
      hn::Stream(hn::Load(d, reinterpret_cast<const uint8_t*>(to + i)), d,
                 reinterpret_cast<uint8_t*>(home + i));
    }
  }
}

template <typename Result, typename... Operands>
std::tuple<Operands...> OperandsOf(Result (*body)(Operands...));

template <auto kBody, Form kOut = Form::kLanes, Form kA = Form::kLanes, Form kB = Form::kLanes,
          Form kC = Form::kLanes>
void Kernel(void* out, const void* a, [[maybe_unused]] const void* b,
            [[maybe_unused]] const void* c, int64_t count, const Traffic& traffic) {
  constexpr bool kIsNarrow = kOut == Form::kI32 || kA == Form::kI32 || kB == Form::kI32;
  using Types = decltype(OperandsOf(kBody));
  const Operand<std::tuple_element_t<0, Types>, kA, kIsNarrow> first(a);
  if constexpr (std::tuple_size_v<Types> == 1) {
    MapElements<kBody, kOut>(out, count, traffic, first);
  } else {
    const Operand<std::tuple_element_t<1, Types>, kB, kIsNarrow> second(b);
    if constexpr (std::tuple_size_v<Types> == 2) {
      MapElements<kBody, kOut>(out, count, traffic, first, second);
    } else {
      const Operand<std::tuple_element_t<2, Types>, kC, kIsNarrow> third(c);
      MapElements<kBody, kOut>(out, count, traffic, first, second, third);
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

HWY_INLINE uint8_t AndBytes(uint8_t a, uint8_t b) { return std::min(a, b) != 0 ? 1 : 0; }
HWY_INLINE uint8_t OrBytes(uint8_t a, uint8_t b) { return (a | b) != 0 ? 1 : 0; }
HWY_INLINE uint8_t NotByte(uint8_t a) { return a == 0 ? 1 : 0; }
template <>
constexpr auto kBodyOf<Op::kAnd> = AndBytes;
template <>
constexpr auto kBodyOf<Op::kOr> = OrBytes;
template <>
constexpr auto kBodyOf<Op::kNot> = NotByte;

constexpr const auto& kList = kVariants</*kInteger=*/true>;

template <size_t... kI>
constexpr std::array<LaneKernel, sizeof...(kI)> ListKernels(std::index_sequence<kI...> /*all*/) {
  return {Kernel<kBodyOf<kList[kI].op>, kList[kI].out, kList[kI].operands[0], kList[kI].operands[1],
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
    case DType::kU8:
      return {Kernel<Cast<Integer, uint8_t>>, Kernel<Cast<uint8_t, Integer>>};
    case DType::kI8:
      return {Kernel<Cast<Integer, int8_t>>, Kernel<Cast<int8_t, Integer>>};
    case DType::kI64:
      return {Kernel<Cast<Integer, Integer>>, Kernel<Cast<Integer, Integer>>};
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      break;
  }
  return {};
}

template <typename T>
void SequenceOf(T* out, int64_t first, int64_t step, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(first + i * step);
}

void Sequence(void* out, DType dtype, int64_t first, int64_t step, int64_t count) {
  if (dtype == DType::kI32) return SequenceOf(static_cast<int32_t*>(out), first, step, count);
  SequenceOf(static_cast<int64_t*>(out), first, step, count);
}

LaneKernel LoadKernel(DType dtype) { return ConversionsOf(dtype).load; }
LaneKernel StoreKernel(DType dtype) { return ConversionsOf(dtype).store; }

template <Op kOp, class V>
HWY_INLINE V Combined(V a, V b) {
  if constexpr (kOp == Op::kIntAdd) return hn::Add(a, b);
  return kOp == Op::kIntMaximum ? hn::Max(a, b) : hn::Min(a, b);
}

template <class D, typename T>
HWY_INLINE hn::Vec<D> LoadAs(D d, const T* from) {
  if constexpr (std::is_same_v<T, hn::TFromD<D>>) {
    return hn::LoadU(d, from);
  } else {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<T, D>(), from));
  }
}

template <Op kOp, typename T>
void ReduceRows(void* out, const void* operand, int64_t rows, int64_t length,
                const Traffic& traffic) {
  using Total = std::conditional_t<kOp == Op::kIntAdd, int64_t, T>;
  const hn::ScalableTag<Total> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  PacedPrefetch ahead(traffic.prefetch, rows * (length / (2 * kLanes) + 1));
  for (int64_t row = 0; row < rows; ++row) {
    const T* elements = static_cast<const T*>(operand) + row * length;
    Integer total = kOp == Op::kIntAdd ? 0 : elements[0];
    int64_t i = 0;
    if (length >= 2 * kLanes) {
      auto totals = hn::Set(d, static_cast<Total>(total));
      for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
        ahead.Tick();
        totals = Combined<kOp>(
            totals, Combined<kOp>(LoadAs(d, elements + i), LoadAs(d, elements + i + kLanes)));
      }
      std::array<Total, kLanes> lanes;
      hn::StoreU(totals, d, lanes.data());
      for (const Total lane : lanes) total = kBodyOf<kOp>(total, lane);
    }
    ahead.Tick();
    for (; i < length; ++i) total = kBodyOf<kOp>(total, elements[i]);
    Write(out, row, total);
  }
}

template <typename T>
ReduceKernel RowKernelOf(Op op) {
  if (op == Op::kIntAdd) return ReduceRows<Op::kIntAdd, T>;
  if (op == Op::kIntMaximum) return ReduceRows<Op::kIntMaximum, T>;
  return op == Op::kIntMinimum ? ReduceRows<Op::kIntMinimum, T> : nullptr;
}

ReduceKernel RowKernel(Op op, Form operand) {
  if (operand == Form::kI32) return RowKernelOf<int32_t>(op);
  return operand == Form::kLanes ? RowKernelOf<int64_t>(op) : nullptr;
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
HWY_EXPORT(Sequence);

void WriteSequence(void* out, DType dtype, int64_t first, int64_t step, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Sequence)(out, dtype, first, step, count);
}

LaneKernel FindIntegerKernel(Op op, Form out, std::array<Form, 3> operands) {
  return FindVariant({op, out, operands}, kVariants<true>, HWY_DYNAMIC_DISPATCH(Kernels)());
}

LaneKernel FindIntegerLoadKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(LoadKernel)(dtype); }
LaneKernel FindIntegerStoreKernel(DType dtype) { return HWY_DYNAMIC_DISPATCH(StoreKernel)(dtype); }
ReduceKernel FindIntegerReduceKernel(Op op, Form operand) {
  return HWY_DYNAMIC_DISPATCH(RowKernel)(op, operand);
}

}  // namespace halfpipe::simd
#endif
