// Highway vectors as the lane types that kernels/ops/float_bodies-inl.h asks for.
#if defined(HALFPIPE_SIMD_REAL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_REAL_INL_H_
#undef HALFPIPE_SIMD_REAL_INL_H_
#else
#define HALFPIPE_SIMD_REAL_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::ScalableTag<uint32_t>;
using FloatVector = hn::Vec<FloatTag>;
using Test = hn::Mask<FloatTag>;

inline constexpr int64_t kVectorLanes = hn::MaxLanes(FloatTag());
inline constexpr bool kMulAddIsFused =
    HWY_TARGET <= HWY_AVX2 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64);

// The conversions are implicit so that one formula serves both these and plain numbers.
// NOLINTBEGIN(google-explicit-constructor)
struct Real {
  HWY_INLINE Real(FloatVector vector) : lanes(vector) {}
  HWY_INLINE Real(float constant) : lanes(hn::Set(FloatTag(), constant)) {}
  FloatVector lanes;
};

struct Word {
  HWY_INLINE Word(hn::Vec<WordTag> vector) : lanes(vector) {}
  HWY_INLINE Word(uint32_t constant) : lanes(hn::Set(WordTag(), constant)) {}
  hn::Vec<WordTag> lanes;
};
// NOLINTEND(google-explicit-constructor)

HWY_INLINE Real operator-(Real x) { return hn::Neg(x.lanes); }
HWY_INLINE Real operator+(Real a, Real b) { return hn::Add(a.lanes, b.lanes); }
HWY_INLINE Real operator-(Real a, Real b) { return hn::Sub(a.lanes, b.lanes); }
HWY_INLINE Real operator*(Real a, Real b) { return hn::Mul(a.lanes, b.lanes); }
HWY_INLINE Real operator/(Real a, Real b) { return hn::Div(a.lanes, b.lanes); }
HWY_INLINE Test operator==(Real a, Real b) { return hn::Eq(a.lanes, b.lanes); }
// Highway's Ne is false for NaN on some targets.
HWY_INLINE Test operator!=(Real a, Real b) { return hn::Not(hn::Eq(a.lanes, b.lanes)); }
HWY_INLINE Test operator<(Real a, Real b) { return hn::Lt(a.lanes, b.lanes); }
HWY_INLINE Test operator<=(Real a, Real b) { return hn::Le(a.lanes, b.lanes); }

HWY_INLINE Word operator+(Word a, Word b) { return hn::Add(a.lanes, b.lanes); }
HWY_INLINE Word operator&(Word a, Word b) { return hn::And(a.lanes, b.lanes); }
HWY_INLINE Word operator|(Word a, Word b) { return hn::Or(a.lanes, b.lanes); }
HWY_INLINE Word operator^(Word a, Word b) { return hn::Xor(a.lanes, b.lanes); }
HWY_INLINE Word operator<<(Word x, int places) { return hn::ShiftLeftSame(x.lanes, places); }
HWY_INLINE Word operator>>(Word x, int places) { return hn::ShiftRightSame(x.lanes, places); }

HWY_INLINE Word BitsOf(Real x) { return hn::BitCast(WordTag(), x.lanes); }
HWY_INLINE Real FromBits(Word bits) { return hn::BitCast(FloatTag(), bits.lanes); }

HWY_INLINE Real Select(Test test, Real a, Real b) { return hn::IfThenElse(test, a.lanes, b.lanes); }
HWY_INLINE Real Truth(Test test) { return hn::IfThenElseZero(test, hn::Set(FloatTag(), 1.0F)); }
HWY_INLINE Real MulAdd(Real a, Real b, Real c) { return hn::MulAdd(a.lanes, b.lanes, c.lanes); }
HWY_INLINE Real Sqrt(Real x) { return hn::Sqrt(x.lanes); }

// The bodies need Min and Max to return b for equal operands or a NaN. x86's instructions do that;
// other targets compare and select.
#if HWY_TARGET <= HWY_SSE4
HWY_INLINE Real Min(Real a, Real b) { return hn::Min(a.lanes, b.lanes); }
HWY_INLINE Real Max(Real a, Real b) { return hn::Max(a.lanes, b.lanes); }
#else
HWY_INLINE Real Min(Real a, Real b) { return Select(a < b, a, b); }
HWY_INLINE Real Max(Real a, Real b) { return Select(b < a, a, b); }
#endif

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
