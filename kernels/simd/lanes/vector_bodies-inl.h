// The vector body of each float operation in op.h. kernels/ops/bodies.h has the scalar ones.
#if defined(HALFPIPE_SIMD_VECTOR_BODIES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_VECTOR_BODIES_INL_H_
#undef HALFPIPE_SIMD_VECTOR_BODIES_INL_H_
#else
#define HALFPIPE_SIMD_VECTOR_BODIES_INL_H_
#endif

#include <array>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/vector_calls.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

// SLEEF's name for a function on this target. The finz and cinz ("deterministic") variants are the
// only ones whose result in a lane does not depend on the other lanes.
#undef HP_SLEEF
#if HWY_TARGET == HWY_AVX3
#define HP_SLEEF(name, error) Sleef_finz_##name##f16_##error##avx512f
#elif HWY_TARGET == HWY_AVX2
#define HP_SLEEF(name, error) Sleef_finz_##name##f8_##error##avx2
#elif HWY_TARGET == HWY_SSE4
#define HP_SLEEF(name, error) Sleef_cinz_##name##f4_##error##sse4
#elif HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64
#define HP_SLEEF(name, error) Sleef_finz_##name##f4_##error##advsimd
#endif

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

HWY_INLINE Real Floor(Real x);
HWY_INLINE Real ModerateQuotient(Real a, Real b) { return a / b; }

#pragma push_macro("HP_BODY")
#undef HP_BODY
#define HP_BODY HWY_INLINE
#include "kernels/ops/float_bodies-inl.h"
#pragma pop_macro("HP_BODY")

using LaneArray = std::array<float, kVectorLanes>;

HWY_INLINE LaneArray Spill(Real x) {
  LaneArray lanes;
  hn::StoreU(x.lanes, FloatTag(), lanes.data());
  return lanes;
}

// Applies a scalar body to each lane: the fallback where the target has no vector version.
template <auto kBody, typename... Arrays>
HWY_NOINLINE FloatVector EachLane(const Arrays&... operands) {
  LaneArray results;
  for (int64_t i = 0; i < kVectorLanes; ++i) results[i] = kBody(operands[i]...);
  return hn::LoadU(FloatTag(), results.data());
}

HWY_INLINE Real RoundToF16(Real x) {
  return Widen<Half>(FloatTag(), Narrow<Half>(FloatTag(), x.lanes));
}

HWY_INLINE Real Fma(Real a, Real b, Real c) {
  return kMulAddIsFused ? MulAdd(a, b, c) : EachLane<bodies::Fma>(Spill(a), Spill(b), Spill(c));
}

#ifdef HP_SLEEF

// The macros below declare SLEEF's functions themselves. sleef.h declares only those that the
// compiler's flags enable, which leaves out the targets chosen at run time.
using RawVector = decltype(FloatVector().raw);

template <auto kFunction, typename... Reals>
HWY_INLINE Real CallSleef(Real first, Reals... others) {
  RawVector result = first.lanes.raw;
  if constexpr (sizeof(RawVector) > 16) {
    CallInRegisters(kFunction, result, others.lanes.raw...);
  } else {
    result = kFunction(result, others.lanes.raw...);
  }
  return FloatVector{result};
}

#define HP_INSTRUCTION(Id) \
  HWY_INLINE Real Id(Real x) { return hn::Id(x.lanes); }

#define HP_UNARY(Id, name, error)                        \
  extern "C" RawVector HP_SLEEF(name, error)(RawVector); \
  HWY_INLINE Real Id(Real x) { return CallSleef<HP_SLEEF(name, error)>(x); }

// SLEEF 3.5 overflows too early in these functions, so lanes past `limit` take the scalar body.
#define HP_LIMITED(Id, name, error, limit)                       \
  HP_UNARY(Id##Within, name, error)                              \
  HWY_INLINE Real Id(Real x) {                                   \
    const Real within = Id##Within(x);                           \
    const Test past = Real(limit) < Abs(x);                      \
    if (hn::AllFalse(FloatTag(), past)) return within;           \
    return Select(past, EachLane<bodies::Id>(Spill(x)), within); \
  }

#define HP_BINARY(Id, name, error)                                  \
  extern "C" RawVector HP_SLEEF(name, error)(RawVector, RawVector); \
  HWY_INLINE Real Id(Real a, Real b) { return CallSleef<HP_SLEEF(name, error)>(a, b); }

#else

#define HP_INSTRUCTION(Id) \
  HWY_INLINE Real Id(Real x) { return EachLane<bodies::Id>(Spill(x)); }
#define HP_UNARY(Id, name, ...) \
  HWY_INLINE Real Id(Real x) { return EachLane<name##f>(Spill(x)); }
#define HP_LIMITED(Id, ...) HP_INSTRUCTION(Id)
#define HP_BINARY(Id, ...) \
  HWY_INLINE Real Id(Real a, Real b) { return EachLane<bodies::Id>(Spill(a), Spill(b)); }

#endif

HP_INSTRUCTION(Floor)
HP_INSTRUCTION(Ceil)
HP_INSTRUCTION(Round)
HP_INSTRUCTION(Trunc)
// SLEEF's u10 and u35 mean errors of 1.0 and 3.5 ulp. docs/numerics.md allows at least 8.
HP_UNARY(Expm1, expm1, u10)
HP_UNARY(Log10, log10, u10)
HP_UNARY(AnySin, sin, u35)
HP_UNARY(AnyCos, cos, u35)
HP_UNARY(Tan, tan, u35)
HP_UNARY(Asin, asin, u35)
HP_UNARY(Acos, acos, u35)
HP_UNARY(Atan, atan, u35)
HP_UNARY(Atanh, atanh, u10)
HP_LIMITED(Log1p, log1p, u10, 1e37F)
HP_LIMITED(Sinh, sinh, u35, 87.0F)
HP_LIMITED(Cosh, cosh, u35, 87.0F)
HP_LIMITED(Asinh, asinh, u10, 1e19F)
HP_LIMITED(Acosh, acosh, u10, 1e19F)
HP_BINARY(Atan2, atan2, u35)

#undef HP_INSTRUCTION
#undef HP_UNARY
#undef HP_LIMITED
#undef HP_BINARY

// C's fmod, which is exact. A truncated quotient below 2^23 is either right or one too high, and a
// fused multiply-add subtracts that multiple of b without rounding. Other cases call fmodf.
HWY_INLINE Real Fmod(Real a, Real b) {
  const Real quotient = Trunc(Abs(a) / Abs(b));
  const Test easy = hn::And(quotient < 0x1p23F, Abs(b) <= kLargestFloat);
  if (!kMulAddIsFused || !hn::AllTrue(FloatTag(), easy)) return EachLane<fmodf>(Spill(a), Spill(b));
  const Real rest = MulAdd(-quotient, Abs(b), Abs(a));
  return CopySign(Select(rest < 0.0F, rest + Abs(b), rest), a);
}
HWY_INLINE Real Remainder(Real a, Real b) { return FlooredRemainder(Fmod(a, b), b); }
HWY_INLINE Real FloorDivide(Real a, Real b) { return FlooredQuotient(a, b, Fmod(a, b)); }

// sin(x), or with one `quarter_turns` cos(x). Reducing the angle takes fused multiply-adds, and
// more digits of pi for a huge x, so those cases go to `kAny`.
template <auto kAny>
HWY_INLINE Real Sinusoid(Real x, uint32_t quarter_turns) {
  if constexpr (!kMulAddIsFused) return kAny(x);
  constexpr float kRounder = 0x1.8p23F;
  const Real size = Abs(x);
  const Real shifted = MulAdd(size, 0.636619772F, kRounder);
  const Real n = shifted - kRounder;
  // size - n pi / 2, with pi / 2 in three parts.
  const Real r =
      MulAdd(n, 1.71512451e-15F, MulAdd(n, 4.37113883e-8F, MulAdd(n, -1.57079637F, size)));
  // Taylor series, within 3e-8 for |r| <= pi / 4.
  const Real square = r * r;
  const Real sine =
      MulAdd(r * square, Polynomial(square, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), r);
  const Real cosine = Polynomial(square, 1.0F, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320);
  const Word quadrant = BitsOf(shifted) + quarter_turns;
  const Test is_odd = hn::RebindMask(FloatTag(), hn::TestBit(quadrant.lanes, Word(1).lanes));
  const Word sign = (quarter_turns == 0 ? BitsOf(x) ^ (quadrant << 30) : quadrant << 30) & kSignBit;
  const Real result = FromBits(BitsOf(Select(is_odd, cosine, sine)) ^ sign);
  const Test is_huge = Real(1e5F) < size;
  return hn::AllFalse(FloatTag(), is_huge) ? result : Select(is_huge, kAny(x), result);
}
HWY_INLINE Real Sin(Real x) { return Sinusoid<AnySin>(x, 0); }
HWY_INLINE Real Cos(Real x) { return Sinusoid<AnyCos>(x, 1); }

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
