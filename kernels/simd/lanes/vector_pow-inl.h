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

// A float vector's lanes in f64. Each operator works on both halves, so that their long chains of
// dependent instructions are interleaved.
struct Doubles {
  using Tag = hn::ScalableTag<double>;

  // NOLINTNEXTLINE(google-explicit-constructor): as for Real.
  HWY_INLINE Doubles(double constant) : low(hn::Set(Tag(), constant)), high(low) {}
  HWY_INLINE Doubles(hn::Vec<Tag> low, hn::Vec<Tag> high) : low(low), high(high) {}
  HWY_INLINE explicit Doubles(Real x)
      : low(hn::PromoteTo(Tag(), hn::LowerHalf(hn::Half<FloatTag>(), x.lanes))),
        high(hn::PromoteTo(Tag(), hn::UpperHalf(hn::Half<FloatTag>(), x.lanes))) {}

  HWY_INLINE Real Rounded() const {
    const hn::Half<FloatTag> dh;
    return hn::Combine(FloatTag(), hn::DemoteTo(dh, high), hn::DemoteTo(dh, low));
  }

  hn::Vec<Tag> low;
  hn::Vec<Tag> high;
};

HWY_INLINE Doubles operator+(Doubles a, Doubles b) { return {a.low + b.low, a.high + b.high}; }
HWY_INLINE Doubles operator-(Doubles a, Doubles b) { return {a.low - b.low, a.high - b.high}; }
HWY_INLINE Doubles operator*(Doubles a, Doubles b) { return {a.low * b.low, a.high * b.high}; }
HWY_INLINE Doubles operator/(Doubles a, Doubles b) { return {a.low / b.low, a.high / b.high}; }
HWY_INLINE Doubles MulAdd(Doubles a, Doubles b, Doubles c) {
  return {hn::MulAdd(a.low, b.low, c.low), hn::MulAdd(a.high, b.high, c.high)};
}
// As for Real: the low bits of `shifted` become an exponent.
HWY_INLINE Doubles PowerOfTwo(Doubles shifted) {
  const hn::RebindToUnsigned<Doubles::Tag> du;
  return {hn::BitCast(Doubles::Tag(), hn::ShiftLeft<52>(hn::BitCast(du, shifted.low))),
          hn::BitCast(Doubles::Tag(), hn::ShiftLeft<52>(hn::BitCast(du, shifted.high)))};
}

// c0 + c1 x + c2 x^2 + c3 x^3, by Estrin's scheme.
HWY_INLINE Doubles Cubic(Doubles x, double c0, double c1, double c2, double c3) {
  return MulAdd(MulAdd(x, c3, c2), x * x, MulAdd(x, c1, c0));
}

// (2^n m)^y, as 2^(y (n + log2(m))), where that exponent is within +-1000. It needs about 32 good
// bits, so this works in f64. The result is then within 2^-29 before it is rounded, and exact
// powers such as 10^4 stay exact.
HWY_INLINE Real PowerInDoubles(Real n, Real m, Real y) {
  // log(m) is 2 atanh(s).
  const Doubles s = (Doubles(m) - 1) / (Doubles(m) + 1);
  const Doubles s2 = s * s;
  const Doubles atanh_over_s =
      MulAdd(Cubic(s2, 1.0 / 9, 1.0 / 11, 1.0 / 13, 1.0 / 15), (s2 * s2) * (s2 * s2),
             Cubic(s2, 1, 1.0 / 3, 1.0 / 5, 1.0 / 7));
  const Doubles t =
      MulAdd(atanh_over_s, s * (Doubles(y) * (2 * std::numbers::log2e)), Doubles(y) * Doubles(n));
  constexpr double kDoubleShifter = 0x1.8p52 + 1023;
  const Doubles shifted = t + kDoubleShifter;
  const Doubles r = (t - (shifted - kDoubleShifter)) * std::numbers::ln2;
  const Doubles expm1_over_r = MulAdd(Cubic(r, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320),
                                      (r * r) * (r * r), Cubic(r, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24));
  const Doubles scale = PowerOfTwo(shifted);
  return MulAdd(expm1_over_r, r * scale, scale).Rounded();
}

// With all of C's special cases.
inline HWY_NOINLINE FloatVector AnyPow(FloatVector base, FloatVector exponent) {
  const Real a = base;
  const Real b = exponent;
  const Real infinity = FromBits(kInfinityBits);
  const Real size = Abs(a);
  const Binade binade = BinadeOf(size);
  const Real n = Select(size == 0.0F, -infinity, Select(size < infinity, binade.n, size));
  // This is within a factor of two of the result's exponent, and so tells where f32 has only 0 or
  // infinity for it. Those lanes go through the formula with a harmless exponent.
  const Real rough = b * MulAdd(binade.m - 1.0F, kLog2OfE, n);
  const Test is_within = Abs(rough) < 400.0F;
  Real result = PowerInDoubles(binade.n, binade.m, Select(is_within, b, 0.0F));
  result = Select(is_within, result, Select(rough < 0.0F, 0.0F, rough * infinity));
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
