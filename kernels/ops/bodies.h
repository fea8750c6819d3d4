// The scalar body of each operation in op.h: a function named after its Id, on float and long long.
// Generated CUDA kernels call these too. NVRTC has no standard library, so there this file includes
// only float_bodies-inl.h.
//
// Compile with -ffp-contract=off or --fmad=false, because fusing a product into a sum changes bits.
#pragma once

#ifdef __CUDACC_RTC__
#define HP_BODY __device__ __forceinline__
#else
#include <math.h>    // NOLINT(modernize-deprecated-headers): CUDA has only the global names.
#include <string.h>  // NOLINT(modernize-deprecated-headers)
#define HP_BODY inline
#endif

namespace halfpipe::bodies {

using Real = float;
using Word = unsigned;
using Integer = long long;
using Unsigned = unsigned long long;

#ifdef __CUDACC_RTC__
HP_BODY Word BitsOf(Real x) { return __float_as_uint(x); }
HP_BODY Real FromBits(Word bits) { return __uint_as_float(bits); }
#else
HP_BODY Word BitsOf(Real x) {
  Word bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}
HP_BODY Real FromBits(Word bits) {
  Real x;
  memcpy(&x, &bits, sizeof x);
  return x;
}
#endif

constexpr bool kMulAddIsFused = true;
HP_BODY Real MulAdd(Real a, Real b, Real c) { return fmaf(a, b, c); }
HP_BODY Real Select(bool test, Real a, Real b) { return test ? a : b; }
HP_BODY Real Truth(bool test) { return test ? 1.0F : 0.0F; }
HP_BODY Real Min(Real a, Real b) { return a < b ? a : b; }
HP_BODY Real Max(Real a, Real b) { return a > b ? a : b; }
HP_BODY Real Sqrt(Real x) { return sqrtf(x); }
HP_BODY Real Floor(Real x) { return floorf(x); }

// On a GPU these are the steps of an IEEE division, without its branch for extreme operands. That
// branch keeps the compiler from interleaving the work of several lanes.
HP_BODY Real ModerateQuotient(Real a, Real b) {
#ifdef __CUDACC_RTC__
  Real reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  reciprocal = fmaf(reciprocal, fmaf(-b, reciprocal, 1.0F), reciprocal);
  const Real estimate = a * reciprocal;
  return fmaf(reciprocal, fmaf(-b, estimate, a), estimate);
#else
  return a / b;
#endif
}

#include "kernels/ops/float_bodies-inl.h"

HP_BODY Real Fma(Real a, Real b, Real c) { return fmaf(a, b, c); }
HP_BODY Real Ceil(Real x) { return ceilf(x); }
HP_BODY Real Round(Real x) { return rintf(x); }
HP_BODY Real Trunc(Real x) { return truncf(x); }
HP_BODY Real Remainder(Real a, Real b) { return FlooredRemainder(fmodf(a, b), b); }
HP_BODY Real FloorDivide(Real a, Real b) { return FlooredQuotient(a, b, fmodf(a, b)); }

HP_BODY Real Expm1(Real x) { return expm1f(x); }
HP_BODY Real Log10(Real x) { return log10f(x); }
HP_BODY Real Log1p(Real x) { return log1pf(x); }
HP_BODY Real Sin(Real x) { return sinf(x); }
HP_BODY Real Cos(Real x) { return cosf(x); }
HP_BODY Real Tan(Real x) { return tanf(x); }
HP_BODY Real Asin(Real x) { return asinf(x); }
HP_BODY Real Acos(Real x) { return acosf(x); }
HP_BODY Real Atan(Real x) { return atanf(x); }
HP_BODY Real Sinh(Real x) { return sinhf(x); }
HP_BODY Real Cosh(Real x) { return coshf(x); }
HP_BODY Real Asinh(Real x) { return asinhf(x); }
HP_BODY Real Acosh(Real x) { return acoshf(x); }
HP_BODY Real Atanh(Real x) { return atanhf(x); }
// pow(a, 0) and pow(1, b) are always 1, but the C library gives NaN if the other operand is a
// signaling NaN.
HP_BODY Real AnyPow(Real a, Real b) { return b == 0 || a == 1 ? 1.0F : powf(a, b); }
HP_BODY Real Pow(Real a, Real b) { return b == 2 || b == 3 ? SquareOrCube(a, b) : AnyPow(a, b); }
HP_BODY Real Atan2(Real a, Real b) { return atan2f(a, b); }

HP_BODY Real RoundToF16(Real x) {
#ifdef __CUDACC_RTC__
  Real rounded;
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %1; cvt.f32.f16 %0, h; }" : "=f"(rounded) : "f"(x));
  return rounded;
#else
  const Real size = Abs(x);
  // This power of two has the same ulp in f32 as the result has in f16, so adding it and
  // subtracting it again rounds to f16.
  const Real anchor = FromBits(BitsOf(Max(0x1p-14F, size)) & kInfinityBits) * 0x1p13F;
  return CopySign(size >= 65520.0F ? FromBits(kInfinityBits) : (size + anchor) - anchor, x);
#endif
}

HP_BODY Integer IntAdd(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
}
HP_BODY Integer IntSubtract(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Unsigned>(a) - static_cast<Unsigned>(b));
}
HP_BODY Integer IntMultiply(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Unsigned>(a) * static_cast<Unsigned>(b));
}
HP_BODY Integer IntNegate(Integer x) { return IntSubtract(0, x); }
HP_BODY Integer IntAbs(Integer x) { return x < 0 ? IntNegate(x) : x; }
HP_BODY Integer IntSign(Integer x) { return (x > 0 ? 1 : 0) - (x < 0 ? 1 : 0); }
// As in NumPy, the quotient rounds down, the remainder has the divisor's sign, and a divisor of 0
// gives 0. Divisors of 0 and -1 are handled first, since a / 0 and INT64_MIN / -1 both trap.
HP_BODY Integer IntFloorDivide(Integer a, Integer b) {
  if (b == 0 || b == -1) return IntMultiply(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
HP_BODY Integer IntRemainder(Integer a, Integer b) {
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}
HP_BODY Integer IntMaximum(Integer a, Integer b) { return a > b ? a : b; }
HP_BODY Integer IntMinimum(Integer a, Integer b) { return a < b ? a : b; }
HP_BODY Integer IntAnd(Integer a, Integer b) { return a & b; }
HP_BODY Integer IntOr(Integer a, Integer b) { return a | b; }
HP_BODY Integer IntXor(Integer a, Integer b) { return a ^ b; }
HP_BODY Real IntEqual(Integer a, Integer b) { return Truth(a == b); }
HP_BODY Real IntNotEqual(Integer a, Integer b) { return Truth(a != b); }
HP_BODY Real IntLess(Integer a, Integer b) { return Truth(a < b); }
HP_BODY Real IntLessEqual(Integer a, Integer b) { return Truth(a <= b); }
HP_BODY Integer IntWhere(Real test, Integer a, Integer b) { return test == 0 ? b : a; }
HP_BODY Integer WrapToI32(Integer x) { return static_cast<int>(x); }

// Output number `index` of the SplitMix64 generator (Steele, Lea and Flood, 2014), which can jump
// to any output at once.
HP_BODY Unsigned SplitMix(Unsigned state, Unsigned index) {
  Unsigned bits = state + (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  return bits ^ bits >> 31;
}
// A multiple of 2^-24 in [0, 1). The seed is hashed first, so that no two seeds with a simple
// relation give shifted copies of one sequence.
HP_BODY Real Uniform(Integer seed, Integer index) {
  const Unsigned bits =
      SplitMix(SplitMix(static_cast<Unsigned>(seed), 0), static_cast<Unsigned>(index));
  return static_cast<Real>(static_cast<int>(bits >> 40)) * 0x1p-24F;
}

HP_BODY Real IntToF32(Integer x) { return static_cast<Real>(x); }
// Going through f32 cannot round twice: any integer that f32 has to round overflows f16 anyway.
HP_BODY Real IntToF16(Integer x) { return RoundToF16(IntToF32(x)); }
HP_BODY Real IntToBf16(Integer x) {
  const Real nearest = IntToF32(x);
  const Word bits = BitsOf(nearest);
  if ((bits & 0xffffU) != 0x8000U) return RoundToBf16(nearest);
  // `nearest` is halfway between two bf16 values, perhaps only because it was rounded. Move it one
  // ulp back toward x, so that the second rounding goes the right way.
  const Integer beyond = IntAbs(x) - static_cast<Integer>(Abs(nearest));
  return RoundToBf16(FromBits(bits + (beyond > 0 ? 1U : 0U) - (beyond < 0 ? 1U : 0U)));
}

// These two have no branch, so that loops over them vectorize. NaN gives 0.
HP_BODY Integer FloatToI64(Real x) {
  constexpr Integer kLargest = 0x7fffffffffffffffLL;
  const Integer beyond = x > 0 ? kLargest : -kLargest - 1;
  const auto within = static_cast<Integer>(Abs(x) < 0x1p63F ? x : 0.0F);
  return Abs(x) >= 0x1p63F ? beyond : within;
}
HP_BODY Integer FloatToI32(Real x) {
  constexpr int kLargest = 0x7fffffff;
  const int beyond = x > 0 ? kLargest : -kLargest - 1;
  const int within = static_cast<int>(Abs(x) < 0x1p31F ? x : 0.0F);
  return Abs(x) >= 0x1p31F ? beyond : within;
}

// The sign of the exact a - b, as -1, 0 or 1; NaN if b is NaN.
HP_BODY Real IntCompareToFloat(Integer a, Real b) {
  const Real nearest = IntToF32(a);
  // Rounding is monotonic, so only if `a` rounds to `b` must the two be compared as integers.
  if (nearest != b) return IsNan(b) != 0 ? b : CopySign(1.0F, nearest - b);
  if (b == 0x1p63F) return -1.0F;
  const auto whole = static_cast<Integer>(b);
  return IntLess(whole, a) - IntLess(a, whole);
}

}  // namespace halfpipe::bodies
