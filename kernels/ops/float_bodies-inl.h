// Branch-free bodies of float operations, written once for scalars and for SIMD vectors.
//
// This file has no include guard. bodies.h includes it for scalars, and
// kernels/simd/lanes/vector_bodies-inl.h for each SIMD target, each in its own namespace. The
// includer provides
//
//   HP_BODY               the qualifiers of a function
//   Real, Word            lanes of f32 and of u32, with their operators, made from constants
//   BitsOf, FromBits      the casts between them
//   Select(test, a, b)    a where the comparison `test` holds, else b
//   Truth(test)           1 or 0
//   Min(a, b), Max(a, b)  b if the two are equal or either is NaN
//   MulAdd(a, b, c)       a * b + c, with one rounding if kMulAddIsFused and otherwise two
//   ModerateQuotient      a / b, where each is NaN or has a size from 2^-32 to 2^32
//   Sqrt, Floor
//
// Each polynomial minimizes the worst error of the function that uses it. They were fitted by
// Lawson's reweighted least squares on 1,500 Chebyshev nodes. Stated errors leave out rounding.

constexpr unsigned kSignBit = 0x80000000U;
constexpr unsigned kInfinityBits = 0x7f800000U;
constexpr unsigned kNanBits = 0x7fc00000U;
constexpr float kLargestFloat = 3.40282347e38F;
constexpr float kLog2OfE = 1.44269504F;
constexpr float kLogOf2 = 0.693147181F;

HP_BODY Real Add(Real a, Real b) { return a + b; }
HP_BODY Real Subtract(Real a, Real b) { return a - b; }
HP_BODY Real Multiply(Real a, Real b) { return a * b; }
HP_BODY Real Divide(Real a, Real b) { return a / b; }
HP_BODY Real Rsqrt(Real x) { return 1.0F / Sqrt(x); }
HP_BODY Real Negate(Real x) { return -x; }
HP_BODY Real Abs(Real x) { return FromBits(BitsOf(x) & ~kSignBit); }
HP_BODY Real CopySign(Real size, Real sign) {
  return FromBits(BitsOf(Abs(size)) | (BitsOf(sign) & kSignBit));
}

HP_BODY Real Equal(Real a, Real b) { return Truth(a == b); }
HP_BODY Real NotEqual(Real a, Real b) { return Truth(a != b); }
HP_BODY Real Less(Real a, Real b) { return Truth(a < b); }
HP_BODY Real LessEqual(Real a, Real b) { return Truth(a <= b); }
HP_BODY Real IsNan(Real x) { return NotEqual(x, x); }
HP_BODY Real IsInf(Real x) { return Less(kLargestFloat, Abs(x)); }
HP_BODY Real IsFinite(Real x) { return LessEqual(Abs(x), kLargestFloat); }
HP_BODY Real And(Real a, Real b) { return FromBits(BitsOf(a) & BitsOf(b)); }
HP_BODY Real Or(Real a, Real b) { return FromBits(BitsOf(a) | BitsOf(b)); }
HP_BODY Real Not(Real x) { return Equal(x, 0.0F); }
HP_BODY Real Where(Real test, Real a, Real b) { return Select(test == 0.0F, b, a); }
// As in NumPy, both zeros give +0, and NaN stays NaN.
HP_BODY Real Sign(Real x) {
  return Select(x <= FromBits(kInfinityBits), Less(0.0F, x) - Less(x, 0.0F), x);
}

// IEEE 754's minimum and maximum: NaN propagates and -0 is below +0, so the order of operands never
// matters. Min(a, b) and Min(b, a) differ only for zeros and NaN, and a bitwise or of the two keeps
// both a NaN and a minus sign. Maximum subtracts their xor to turn that -0 back into +0.
HP_BODY Real Minimum(Real a, Real b) { return FromBits(BitsOf(Min(a, b)) | BitsOf(Min(b, a))); }
HP_BODY Real Maximum(Real a, Real b) {
  const Word first = BitsOf(Max(a, b));
  const Word second = BitsOf(Max(b, a));
  return FromBits(first | second) - FromBits(first ^ second);
}
// Adding +0 turns -0 into +0.
HP_BODY Real Relu(Real x) { return Max(0.0F, x) + 0.0F; }

// NumPy's a % b and a // b, from `truncated`, which is C's fmod(a, b) and so has the sign of a.
HP_BODY Real FlooredRemainder(Real truncated, Real b) {
  const Real same_sign = CopySign(truncated, b);
  return Select(same_sign == truncated, same_sign, truncated + b);
}
HP_BODY Real FlooredQuotient(Real a, Real b, Real truncated) {
  // This is an integer up to rounding error, whereas floor(a / b) can be one too high.
  const Real quotient = (a - truncated) / b - NotEqual(CopySign(truncated, b), truncated);
  const Real below = Floor(quotient);
  const Real nearest = below + Less(0.5F, quotient - below);
  return Select(b == 0.0F, a / b, CopySign(nearest, a / b));
}

// pow for the commonest exponents, 2 and 3. Multiplying gets pow's special cases right.
HP_BODY Real SquareOrCube(Real x, Real exponent) {
  // The largest base with a finite cube. Its square rounds up, so the cube would overflow unless
  // the last factor is made slightly smaller.
  constexpr float kLargestCubed = 6981463572480.0F;
  constexpr float kJustUnderOne = 1 - 0x1p-23F;
  const Real last = Select(Abs(x) == kLargestCubed, x * kJustUnderOne, x);
  return x * x * Select(exponent == 2.0F, 1.0F, last);
}

HP_BODY Real RoundToBf16(Real x) {
  const Word bits = BitsOf(x);
  const Word rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) & 0xffff0000U;
  return Select(Abs(x) <= FromBits(kInfinityBits), FromBits(rounded), FromBits(kNanBits));
}

// c0 + c1 x + c2 x^2 + ...
HP_BODY Real Polynomial(Real /*x*/, float c0) { return c0; }
template <typename... Floats>
HP_BODY Real Polynomial(Real x, float c0, float c1, Floats... higher) {
  return MulAdd(Polynomial(x, c1, higher...), x, c0);
}

// 1.5 * 2^23 plus the exponent bias. Adding it to a float rounds that to an integer n, and leaves
// the biased exponent of 2^n in the low bits of the sum.
constexpr float kShifter = 12582912.0F + 127;
// The same for 2^(n - 1), which is still finite when n is 128.
constexpr float kHalvingShifter = kShifter - 1;
// Moves those low bits into the exponent field, which gives the power of two. 2^-127 becomes zero.
HP_BODY Real PowerOfTwo(Real shifted) { return FromBits(BitsOf(shifted) << 23); }

// Results below 2^-125.5 become zero.
HP_BODY Real Exp(Real x) {
  x = Min(89.0F, Max(-87.3F, x));
  const Real shifted = MulAdd(x, kLog2OfE, kHalvingShifter);
  const Real n = shifted - kHalvingShifter;
  // Without a fused multiply-add, n log(2) would round. It is then split in two (Cody and Waite),
  // so that the larger product is exact.
  const Real r = kMulAddIsFused ? MulAdd(n, -kLogOf2, x)
                                : MulAdd(n, 2.12194440e-4F, MulAdd(n, -0.693359375F, x));
  // 2 exp(r) for |r| <= log(2) / 2, within 9.2e-8.
  return PowerOfTwo(shifted) *
         Polynomial(r, 2.0F, 1.9999994F, 0.999982893F, 0.333352804F, 0.0837967768F, 0.0165804587F);
}

// Exact for every integer, subnormal results included.
HP_BODY Real Exp2(Real x) {
  const auto tiny = x < -64.0F;
  x = Min(128.0F, Max(-126.0F, Select(tiny, x + 64.0F, x)));
  const Real shifted = x + kHalvingShifter;
  const Real r = x - (shifted - kHalvingShifter);
  // 2^(r + 1) for |r| <= 1/2, within 9.2e-8.
  const Real power = PowerOfTwo(shifted) * Polynomial(r, 2.0F, 1.38629401F, 0.480444849F,
                                                      0.111014672F, 0.019343026F, 0.00265294546F);
  return power * Select(tiny, 5.42101086e-20F, 1.0F);
}

// exp(x) - 1 for x from -80 to 0.
HP_BODY Real Expm1OfNegative(Real x) {
  const Real shifted = MulAdd(x, kLog2OfE, kShifter);
  const Real r = MulAdd(shifted - kShifter, -kLogOf2, x);
  // exp(r) - 1 for |r| <= log(2) / 2, within 1.4e-8.
  const Real reduced = MulAdd(
      r * r,
      Polynomial(r, 0.49999997F, 0.166665435F, 0.0416672006F, 0.00836658012F, 0.00138825097F), r);
  const Real scale = PowerOfTwo(shifted);
  return MulAdd(reduced, scale, scale - 1.0F);
}

// A positive finite number as 2^n m, with m between the square roots of 1/2 and 2.
struct Binade {
  Real n;
  Real m;
};
HP_BODY Binade BinadeOf(Real x) {
  constexpr unsigned kRootOfHalfBits = 0x3f3504f3U;
  const auto subnormal = x < 1.17549435e-38F;
  const Word bits = BitsOf(Select(subnormal, x * 8388608.0F, x)) + (0x3f800000U - kRootOfHalfBits);
  const Real m = FromBits((bits & 0x007fffffU) + kRootOfHalfBits);
  const Real n = FromBits((bits >> 23) | 0x4b000000U) -
                 Select(subnormal, 8388608.0F + 127 + 23, 8388608.0F + 127);
  return {n, m};
}

// The logarithm of x to some base. `of_two` and `of_e` are the logarithms of 2 and e to that base.
HP_BODY Real Logarithm(Real x, float of_two, float of_e) {
  const auto [n, m] = BinadeOf(x);
  // log(m) is 2 atanh(s); within 1.5e-7.
  const Real s = (m - 1.0F) / (m + 1.0F);
  const Real of_m = s * Polynomial(s * s, 2 * of_e, 0.66655612F * of_e, 0.412023842F * of_e);
  const Real of_positive = Select(x <= kLargestFloat, MulAdd(n, of_two, of_m), x);
  const Real of_other = Select(x == 0.0F, FromBits(kSignBit | kInfinityBits), FromBits(kNanBits));
  return Select(0.0F < x, of_positive, of_other);
}
HP_BODY Real Log(Real x) { return Logarithm(x, kLogOf2, 1.0F); }
HP_BODY Real Log2(Real x) { return Logarithm(x, 1.0F, kLog2OfE); }

HP_BODY Real Tanh(Real x) {
  const Real e = Expm1OfNegative(Min(10.0F, Abs(x)) * -2.0F);
  return CopySign(e / (e + 2.0F), x);
}

HP_BODY Real Erf(Real x) {
  const Real t = Min(4.2F, Abs(x));
  // log(erfc(t)), which gives erf(t) within 1.1e-7.
  const Real log_of_tail =
      t * Polynomial(t, -1.12837934F, -0.636610866F, -0.102873579F, 0.0195421241F, -0.000575867132F,
                     -0.000948312751F, 0.000263344467F, -2.35759817e-05F);
  return CopySign(Expm1OfNegative(log_of_tail), x);
}

HP_BODY Real Sigmoid(Real x) { return 1.0F / (1.0F + Exp(-x)); }

// x sigmoid(-minus_gate). Clamping x makes the result -0 for x = -inf, where -inf / inf is NaN.
HP_BODY Real Gated(Real x, Real minus_gate) {
  return Max(-kLargestFloat, x) / (1.0F + Exp(minus_gate));
}
HP_BODY Real Silu(Real x) { return Gated(x, -x); }
HP_BODY Real GeluTanh(Real x) {
  // -sqrt(8 / pi) (x + 0.044715 x^3)
  return Gated(x, x * MulAdd(x * x, -0.0713548163F, -1.59576912F));
}

// max(x, 0) - t Q(t), where t is |x| and Q the upper tail of the normal distribution. Unlike
// 1 + erf, this does not cancel for negative x.
HP_BODY Real Gelu(Real x) {
  // At this limit PowerOfTwo(shifted) is exactly zero, so the tail term vanishes for any larger
  // |x|.
  const Real t = Min(13.26F, Abs(x));
  const Real square = t * t;
  const Real shifted = MulAdd(square, -kLog2OfE / 2, kShifter);
  const Real r = MulAdd(square, -kLog2OfE / 2, kShifter - shifted);
  // 2^r for |r| <= 1/2, within 2.9e-6.
  const Real power = Polynomial(r, 1.0F, 0.693124175F, 0.240240991F, 0.0559064262F, 0.00958285294F);
  // The quotient is -Q(t) exp(t^2 / 2), within 6.2e-6.
  const Real above = Polynomial(t, -3.95158625F, -1.94626248F, -0.402168959F, 0.000103803104F);
  const Real below = MulAdd(MulAdd(t + 4.9810915F, t, 10.2000484F), t, 7.90312433F);
  return MulAdd(ModerateQuotient(above, below) * (power * t), PowerOfTwo(shifted), Max(-0.0F, x));
}
