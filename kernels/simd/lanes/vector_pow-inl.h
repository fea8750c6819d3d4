// The vector body of `pow`.
#if defined(HALFPIPE_SIMD_VECTOR_POW_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_VECTOR_POW_INL_H_
#undef HALFPIPE_SIMD_VECTOR_POW_INL_H_
#else
#define HALFPIPE_SIMD_VECTOR_POW_INL_H_
#endif

#include <cstdint>
#include <numbers>

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR && HWY_HAVE_FLOAT64

using HalfVector = hn::Vec<hn::Half<FloatTag>>;

// (2^n m)^y, as 2^(y (n + log2(m))). The exponent needs about 32 good bits, so this works in f64.
// The result is then within 2^-29 before it is rounded, and exact powers such as 10^4 stay exact.
HWY_INLINE HalfVector PowerInDoubles(HalfVector n, HalfVector m, HalfVector y) {
  const hn::ScalableTag<double> d;
  const hn::RebindToUnsigned<decltype(d)> du;
  const auto one = hn::Set(d, 1.0);
  // log(m) is 2 atanh(s), whose series has the odd powers of s.
  const auto s = (hn::PromoteTo(d, m) - one) / (hn::PromoteTo(d, m) + one);
  auto series = hn::Set(d, 2 * std::numbers::log2e / 13);
  HWY_UNROLL(6)
  for (int power = 11; power > 0; power -= 2) {
    series = hn::MulAdd(series, s * s, hn::Set(d, 2 * std::numbers::log2e / power));
  }
  auto t = hn::PromoteTo(d, y) * hn::MulAdd(series, s, hn::PromoteTo(d, n));
  // Beyond this, f32 has only 0 and infinity. Comparisons keep a NaN, unlike Min and Max.
  const auto limit = hn::Set(d, 160.0);
  const auto vanishes = t < hn::Neg(limit);
  t = hn::IfThenZeroElse(vanishes, hn::IfThenElse(t > limit, limit, t));
  // As kShifter, for f64.
  const auto shifter = hn::Set(d, 0x1.8p52 + 1023);
  const auto shifted = t + shifter;
  const auto r = (t - (shifted - shifter)) * hn::Set(d, std::numbers::ln2);
  double coefficient = 1.0 / 40320;
  series = hn::Set(d, coefficient);
  HWY_UNROLL(8)
  for (int power = 8; power > 0; --power) {
    series = hn::MulAdd(series, r, hn::Set(d, coefficient *= power));
  }
  const auto scale = hn::BitCast(d, hn::ShiftLeft<52>(hn::BitCast(du, shifted)));
  return hn::DemoteTo(hn::Half<FloatTag>(), hn::IfThenZeroElse(vanishes, series * scale));
}

// With all of C's special cases.
inline HWY_NOINLINE FloatVector AnyPow(FloatVector base, FloatVector exponent) {
  const Real a = base;
  const Real b = exponent;
  const Real infinity = FromBits(kInfinityBits);
  const Real size = Abs(a);
  const Binade binade = BinadeOf(size);
  const FloatVector n =
      Select(size == 0.0F, -infinity, Select(size < infinity, binade.n, size)).lanes;
  const FloatVector m = binade.m.lanes;
  const hn::Half<FloatTag> dh;
  Real result = hn::Combine(
      FloatTag(),
      PowerInDoubles(hn::UpperHalf(dh, n), hn::UpperHalf(dh, m), hn::UpperHalf(dh, exponent)),
      PowerInDoubles(hn::LowerHalf(dh, n), hn::LowerHalf(dh, m), hn::LowerHalf(dh, exponent)));
  const Test is_whole = Trunc(b) == b;
  result = Select(hn::And(is_whole, Trunc(b * 0.5F) * 2.0F != b), CopySign(result, a), result);
  result =
      Select(hn::AndNot(is_whole, hn::And(a < 0.0F, size < infinity)), FromBits(kNanBits), result);
  const Test is_one =
      hn::Or(hn::Or(b == 0.0F, a == 1.0F), hn::And(size == 1.0F, Abs(b) == infinity));
  return Select(is_one, 1.0F, result).lanes;
}

#else

HWY_INLINE FloatVector AnyPow(FloatVector base, FloatVector exponent) {
  return EachLane<bodies::AnyPow>(Spill(base), Spill(exponent));
}

#endif

// pow(x, 1/2), which unlike a square root is +0 for -0, and infinity for -infinity.
HWY_INLINE Real HalfPower(Real x) { return Select(x < -kLargestFloat, -x, Sqrt(x) + 0.0F); }

// Common operands have faster formulas. Each lane takes the first that applies to it, whatever the
// other lanes hold.
HWY_INLINE Real Pow(Real a, Real b) {
  Test done = hn::Or(b == 2.0F, b == 3.0F);
  if (hn::AllTrue(FloatTag(), done)) return SquareOrCube(a, b);
  Real result = hn::AllFalse(FloatTag(), done) ? a : SquareOrCube(a, b);
  const auto finishes = [&](const Test& applies, const auto& formula) HWY_ATTR {
    if (hn::AllFalse(FloatTag(), applies)) return false;
    result = Select(hn::AndNot(done, applies), formula(), result);
    done = hn::Or(done, applies);
    return hn::AllTrue(FloatTag(), done);
  };
  if (finishes(b == 0.5F, [&]() HWY_ATTR { return HalfPower(a); }) ||
      finishes(b == -0.5F, [&]() HWY_ATTR { return 1.0F / HalfPower(a); }) ||
      finishes(b == -1.0F, [&]() HWY_ATTR { return 1.0F / a; }) ||
      finishes(b == -2.0F, [&]() HWY_ATTR { return (1.0F / a) * (1.0F / a); }) ||
      finishes(a == 2.0F, [&]() HWY_ATTR { return Exp2(b); })) {
    return result;
  }
  return Select(done, result, AnyPow(a.lanes, b.lanes));
}

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
