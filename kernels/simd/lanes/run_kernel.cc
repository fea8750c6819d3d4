#include "kernels/simd/lanes/run_kernel.h"

#include <cstdint>
#include <span>

#include "halfpipe/half.h"
#include "kernels/base/check.h"
#include "kernels/ops/bodies.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/run_kernel.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"
#include "kernels/simd/loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

#if HWY_TARGET <= HWY_AVX2

using Side = Run::Link::Side;

HWY_INLINE Real Second(Real /*a*/, Real b) { return b; }
HWY_INLINE Real KeepIf(Real x, Real test, Real other) { return Where(test, x, other); }
HWY_INLINE Real KeepUnless(Real x, Real test, Real other) { return Where(test, other, x); }
constexpr bool IsCommutative(Op op) {
  return op != Op::kSubtract && op != Op::kDivide && op != Op::kLess && op != Op::kLessEqual;
}
template <auto kBody>
HWY_INLINE Real Swapped(Real a, Real b) {
  return kBody(b, a);
}

// The running values of `count` elements from `first` on. They fill all `kCount` vectors, unless
// that is one.
template <int kCount>
class Values {
 public:
  // They start as the elements of an operand.
  HWY_INLINE Values(int64_t first, int64_t count, Form form, const void* operand)
      : first_(first), count_(count) {
    HWY_UNROLL(8)
    for (FloatVector& vector : vectors_) vector = hn::Zero(FloatTag());
    Combine<Second>(form, operand);
  }

  HWY_INLINE void Compute(void* out, const Run& run, const void* const* operands, bool non_temporal,
                          PacedPrefetch& ahead) {
    for (const Run::Link& link : std::span(run.links).first(run.length)) {
      ahead.Tick();
      switch (link.op) {
#define HP_CASE(Id)                       \
  case Op::k##Id:                         \
    Apply<Op::k##Id, Id>(link, operands); \
    break;
        HP_RUN_OPS(HP_CASE)
#undef HP_CASE
        default:
          HP_UNREACHABLE();
      }
    }
    if (run.out == Form::kF16) return Store(static_cast<Half*>(out) + first_, non_temporal);
    if (run.out == Form::kBf16) return Store(static_cast<BFloat16*>(out) + first_, non_temporal);
    Store(static_cast<float*>(out) + first_, non_temporal);
  }

 private:
  HWY_INLINE bool is_partial() const { return kCount == 1 && count_ < kVectorLanes; }

  template <Op kOp, auto kBody>
  HWY_INLINE void Apply(const Run::Link& link, const void* const*& operands) {
    if constexpr (InfoOf(kOp).arity() == 1) {
      HWY_UNROLL(8)
      for (FloatVector& vector : vectors_) vector = kBody(vector).lanes;
    } else if constexpr (kOp == Op::kWhere) {
      Values other(first_, count_, link.forms[0], *operands++);
      if (link.side == Side::kFirst) return Combine<Where>(link.forms[1], *operands++, other);
      if (link.side == Side::kSecond) return Combine<KeepIf>(link.forms[1], *operands++, other);
      Combine<KeepUnless>(link.forms[1], *operands++, other);
    } else if (kOp == Op::kMultiply && link.side == Side::kBoth) {
      HWY_UNROLL(8)
      for (FloatVector& vector : vectors_) vector = kBody(vector, vector).lanes;
    } else if (!IsCommutative(kOp) && link.side == Side::kSecond) {
      Combine<Swapped<kBody>>(link.forms[0], *operands++);
    } else {
      Combine<kBody>(link.forms[0], *operands++);
    }
  }

  // The body takes the value, then any `middle` one, and then the operand.
  template <auto kBody, typename... Middle>
  HWY_INLINE void Combine(Form form, const void* operand, const Middle&... middle) {
    const auto* floats = static_cast<const float*>(operand);
    if (form == Form::kLanes) return CombineWith<kBody>(floats, middle...);
    if (form == Form::kScalar) return CombineWith<kBody>(Real(*floats), middle...);
    if (form == Form::kF16) return CombineWith<kBody>(static_cast<const Half*>(operand), middle...);
    CombineWith<kBody>(static_cast<const BFloat16*>(operand), middle...);
  }

  template <auto kBody, typename Operand, typename... Middle>
  HWY_INLINE void CombineWith(Operand operand, const Middle&... middle) {
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) {
      const Real last = is_partial() ? FewAt(operand, first_, count_)
                                     : VectorAt(operand, first_ + i * kVectorLanes);
      vectors_[i] = kBody(vectors_[i], middle.vectors_[i]..., last).lanes;
    }
  }

  template <typename T>
  HWY_INLINE void Store(T* out, bool non_temporal) const {
    if constexpr (kCount == 1) {
      if (is_partial()) return NarrowFew(vectors_[0], out, count_);
      Narrow(FloatTag(), vectors_[0], out, non_temporal);
    } else {
      HWY_UNROLL(4)
      for (int i = 0; i < kCount; i += 2) {
        NarrowPair(FloatTag(), vectors_[i], vectors_[i + 1], out + i * kVectorLanes, non_temporal);
      }
    }
  }

  const int64_t first_;
  const int64_t count_;
  FloatVector
      vectors_[kCount];  // NOLINT(modernize-avoid-c-arrays): a template drops the alignment.
};

// Goes on from element `first`, with fewer vectors at a time for what is left.
template <int kCount>
HWY_NOINLINE void RunFrom(int64_t first, void* out, const Run& run, const void* const* operands,
                          int64_t count, const Traffic& traffic) {
  constexpr int64_t kElements = kCount * kVectorLanes;
  constexpr int64_t kLeast = kCount == 1 ? 1 : kElements;
  const bool non_temporal = traffic.non_temporal;
  PacedPrefetch ahead(first == 0 ? traffic.prefetch : CacheLines(), count / kElements * run.length);
  for (; count - first >= kLeast; first += kElements) {
    Values<kCount>(first, count - first, run.first, operands[0])
        .Compute(out, run, operands + 1, non_temporal, ahead);
  }
  if constexpr (kCount > 1) {
    if (first < count) RunFrom<kCount == 8 ? 2 : 1>(first, out, run, operands, count, traffic);
  }
}

void Kernel(void* out, const Run& run, const void* const* operands, int64_t count,
            const Traffic& traffic) {
  RunFrom<8>(0, out, run, operands, count, traffic);
}

RunKernel KernelIfAny() { return Kernel; }

#else

RunKernel KernelIfAny() { return nullptr; }

#endif

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(KernelIfAny);

RunKernel FindRunKernel() { return HWY_DYNAMIC_DISPATCH(KernelIfAny)(); }

}  // namespace halfpipe::simd
#endif
