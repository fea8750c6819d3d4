#include "kernels/ops/evaluate.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "absl/numeric/int128.h"
#include "halfpipe/half.h"
#include "kernels/ops/testing.h"

namespace halfpipe {
namespace {

using enum Op;

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

float OnFloats(Op op, float a, float b = 0, float c = 0) {
  return Evaluate(op, {.real = a}, {.real = b}, {.real = c}).real;
}

Scalar OnIntegers(Op op, int64_t a, int64_t b = 0) {
  return Evaluate(op, {.integer = a}, {.integer = b});
}

TEST(Evaluate, KnownFloatResults) {
  struct Case {
    Op op;
    float a, b, want;
  };
  const std::vector<Case> cases = {{kNegate, 0, 0, -0.0F},
                                   {kAbs, -0.0F, 0, 0},
                                   {kRelu, -0.0F, 0, 0},
                                   {kRelu, kNan, 0, kNan},
                                   {kRelu, -2, 0, 0},
                                   {kRelu, 2, 0, 2},
                                   {kRound, 2.5F, 0, 2},
                                   {kRound, -0.5F, 0, -0.0F},
                                   {kCeil, -0.5F, 0, -0.0F},
                                   {kFloor, -0.5F, 0, -1},
                                   {kTrunc, -2.7F, 0, -2},
                                   {kAnd, 1, 0, 0},
                                   {kAnd, 1, 1, 1},
                                   {kOr, 0, 1, 1},
                                   {kOr, 0, 0, 0},
                                   {kNot, 0, 0, 1},
                                   {kNot, 1, 0, 0},
                                   {kPow, -kInf, 0.5F, kInf},
                                   {kPow, -0.0F, 0.5F, 0},
                                   {kPow, kNan, 0, 1},
                                   {kExp, -kInf, 0, 0},
                                   {kExp, 0, 0, 1},
                                   {kLog, 1, 0, 0},
                                   {kRsqrt, -0.0F, 0, -kInf},
                                   {kSilu, -kInf, 0, -0.0F},
                                   {kGelu, -kInf, 0, -0.0F},
                                   {kGeluTanh, -kInf, 0, -0.0F},
                                   {kGelu, kInf, 0, kInf},
                                   {kSigmoid, 0, 0, 0.5F},
                                   {kSigmoid, kInf, 0, 1},
                                   {kSigmoid, -kInf, 0, 0},
                                   {kTanh, -kInf, 0, -1},
                                   {kErf, kInf, 0, 1},
                                   {kSubtract, 3, 1, 2},
                                   {kDivide, 1, -0.0F, -kInf},
                                   {kMultiply, 0, kInf, kNan}};
  for (const auto& [op, a, b, want] : cases) {
    EXPECT_PRED2(SameFloat, OnFloats(op, a, b), want) << InfoOf(op).id << " " << a << " " << b;
  }
  EXPECT_EQ(OnFloats(kFma, 1 + 0x1p-23F, 1 - 0x1p-23F, -1), -0x1p-46F);
  EXPECT_EQ(OnFloats(kWhere, 1, 2, 3), 2);
  EXPECT_EQ(OnFloats(kWhere, 0, 2, 3), 3);
}

TEST(Evaluate, SignFollowsNumPy) {
  for (const float x : AwkwardFloats()) {
    const float of_number = x == 0 ? 0.0F : std::copysign(1.0F, x);
    EXPECT_PRED2(SameFloat, OnFloats(kSign, x), std::isnan(x) ? kNan : of_number) << x;
  }
  EXPECT_EQ(OnIntegers(kIntSign, kLowest).integer, -1);
  EXPECT_EQ(OnIntegers(kIntSign, 0).integer, 0);
  EXPECT_EQ(OnIntegers(kIntSign, int64_t{1} << 32).integer, 1);
}

TEST(Evaluate, ComparisonsFollowIeee) {
  for (const float a : AwkwardFloats()) {
    EXPECT_EQ(OnFloats(kIsNan, a) == 1, std::isnan(a)) << a;
    EXPECT_EQ(OnFloats(kIsInf, a) == 1, std::isinf(a)) << a;
    EXPECT_EQ(OnFloats(kIsFinite, a) == 1, std::isfinite(a)) << a;
    for (const float b : AwkwardFloats()) {
      EXPECT_EQ(OnFloats(kEqual, a, b) == 1, a == b) << a << " " << b;
      EXPECT_EQ(OnFloats(kNotEqual, a, b) == 1, a != b) << a << " " << b;
      EXPECT_EQ(OnFloats(kLess, a, b) == 1, a < b) << a << " " << b;
      EXPECT_EQ(OnFloats(kLessEqual, a, b) == 1, a <= b) << a << " " << b;
    }
  }
}

TEST(Evaluate, ExtremesPropagateNanAndOrderZeros) {
  for (const float a : AwkwardFloats()) {
    for (const float b : AwkwardFloats()) {
      const bool unordered = std::isunordered(a, b);
      const bool below = a < b || (a == b && std::signbit(a));
      const float low = below ? a : b;
      const float high = below ? b : a;
      EXPECT_PRED2(SameFloat, OnFloats(kMinimum, a, b), unordered ? kNan : low) << a << " " << b;
      EXPECT_PRED2(SameFloat, OnFloats(kMaximum, a, b), unordered ? kNan : high) << a << " " << b;
    }
  }
}

TEST(Evaluate, FunctionsKeepTheirErrorBounds) {
  const std::vector<float> as = AccuracySamples(1);
  const std::vector<float> bs = AccuracySamples(2);
  for (const OpInfo& info : kOps) {
    if (!IsApproximate(info.op)) continue;
    for (size_t i = 0; i < as.size(); ++i) {
      const float got = OnFloats(info.op, as[i], bs[i]);
      ASSERT_TRUE(IsWithinBound(info.op, got, ExactResult(info.op, as[i], bs[i])))
          << info.id << " of " << as[i] << " (and " << bs[i] << ") is not " << got;
    }
  }
}

// Constants fold by a row's definitions and tensors run its bodies, so the two must agree.
TEST(Evaluate, ExactBodiesMatchTheRealDefinition) {
  for (const OpInfo& info : kOps) {
    if (info.involves('i') || IsApproximate(info.op)) continue;
    const auto operand = [&](int position, float x) {
      if (position >= info.arity()) return 0.0F;
      return info.signature[position] == 'b' ? static_cast<float>(x > 0) : x;
    };
    for (const float x : {-7.5F, -2.0F, 0.0F, 0.25F, 2.5F, 2049.0F, kInf, kNan}) {
      for (const float y : {-2.0F, 0.25F, 2.5F, -kInf, kNan}) {
        const float a = operand(0, x);
        const float b = operand(1, y);
        const float c = operand(2, 3);
        EXPECT_PRED2(SameFloat, OnFloats(info.op, a, b, c),
                     static_cast<float>(EvaluateInDouble(info.op, a, b, c)))
            << info.id << " of " << a << " and " << b;
      }
    }
  }
}

TEST(Evaluate, IntegerTwinsMatchTheIntegerDefinition) {
  for (const OpInfo& info : kOps) {
    const std::optional<Op> twin = IntegerTwin(info.op);
    if (!info.keeps_integers || !twin || info.involves('b')) continue;
    for (const int64_t a : AwkwardIntegers()) {
      for (const int64_t b : AwkwardIntegers()) {
        if (b == 0 && info.has(OpTrait::kDivides)) continue;
        const std::optional<absl::int128> exact = EvaluateInInt128(info.op, a, b);
        ASSERT_TRUE(exact.has_value()) << info.id;
        EXPECT_EQ(OnIntegers(*twin, a, b).integer, static_cast<int64_t>(exact.value_or(0)))
            << info.id << " of " << a << " and " << b;
      }
    }
  }
}

TEST(Evaluate, PowersOfTwoAreExact) {
  for (int exponent = -149; exponent <= 127; ++exponent) {
    EXPECT_EQ(OnFloats(kExp2, exponent), std::ldexp(1.0F, exponent));
    EXPECT_EQ(OnFloats(kLog2, std::ldexp(1.0F, exponent)), exponent);
  }
}

TEST(Evaluate, CastsRoundAtEveryBoundary) {
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low :
         {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000}) {
      const auto x = std::bit_cast<float>(high << 16 | low);
      if (!SameFloat(OnFloats(kRoundToF16, x), static_cast<float>(Half(x))) ||
          !SameFloat(OnFloats(kRoundToBf16, x), static_cast<float>(BFloat16(x)))) {
        FAIL() << std::hexfloat << x;
      }
    }
  }
}

TEST(Evaluate, IntegersRoundOnce) {
  EXPECT_EQ(OnIntegers(kIntToBf16, 16842753).real, 16908288);
  std::vector<int64_t> values = AwkwardIntegers();
  for (int shift = 0; shift < 52; ++shift) {
    for (const int64_t tie : {257, 259, 511, 2049, 2051, -257, -259, -2049}) {
      for (const int64_t beside : {-1, 0, 1}) values.push_back(tie * (1LL << shift) + beside);
    }
  }
  for (const int64_t x : values) {
    EXPECT_EQ(OnIntegers(kIntToF16, x).real, static_cast<float>(Half(x))) << x;
    EXPECT_EQ(OnIntegers(kIntToBf16, x).real, static_cast<float>(BFloat16(x))) << x;
  }
  EXPECT_EQ(OnIntegers(kIntToF32, (1LL << 60) + (1LL << 36) + 1).real, 0x1.000002p60F);
}

TEST(Evaluate, IntegerArithmeticWraps) {
  EXPECT_EQ(OnIntegers(kIntAdd, kHighest, 1).integer, kLowest);
  EXPECT_EQ(OnIntegers(kIntSubtract, kLowest, 1).integer, kHighest);
  EXPECT_EQ(OnIntegers(kIntMultiply, kHighest, 2).integer, -2);
  EXPECT_EQ(OnIntegers(kIntNegate, kLowest).integer, kLowest);
  EXPECT_EQ(OnIntegers(kIntAbs, kLowest).integer, kLowest);
  EXPECT_EQ(OnIntegers(kIntAbs, -3).integer, 3);
  EXPECT_EQ(OnIntegers(kWrapToI32, 1LL << 31).integer, -(1LL << 31));
}

TEST(Evaluate, IntegerDivisionRoundsDownAndNeverTraps) {
  for (const int64_t a : AwkwardIntegers()) {
    EXPECT_EQ(OnIntegers(kIntFloorDivide, a, 0).integer, 0);
    EXPECT_EQ(OnIntegers(kIntRemainder, a, 0).integer, 0);
    for (const int64_t b : AwkwardIntegers()) {
      if (b == 0 || (a == kLowest && b == -1)) continue;
      const absl::int128 quotient = OnIntegers(kIntFloorDivide, a, b).integer;
      const int64_t rest = OnIntegers(kIntRemainder, a, b).integer;
      EXPECT_TRUE(quotient * b + rest == a) << a << " " << b;
      EXPECT_TRUE(b > 0 ? 0 <= rest && rest < b : b < rest && rest <= 0) << a << " " << b;
    }
  }
  EXPECT_EQ(OnIntegers(kIntFloorDivide, kLowest, -1).integer, kLowest);
  EXPECT_EQ(OnIntegers(kIntRemainder, kLowest, -1).integer, 0);
}

// The expected values are NumPy's, for float32.
TEST(Evaluate, FloatDivisionWithRemainderFollowsNumPy) {
  struct Case {
    float a, b, quotient, rest;
  };
  for (const auto [a, b, quotient, rest] : {Case{7, 2.5, 2, 2},
                                            {-7, 2.5, -3, 0.5},
                                            {7, -2.5, -3, -0.5},
                                            {-5, 2.5, -2, 0},
                                            {5, -2.5, -2, -0.0F},
                                            {-0.0F, 3, -0.0F, 0},
                                            {-1, -3, 0, -1},
                                            {1, 0.1F, 9, 0.09999999F},
                                            {-1e-30F, 1, -1, 1},
                                            {1, kInf, 0, 1},
                                            {-1, kInf, -1, kInf},
                                            {kInf, 2, kNan, kNan},
                                            {-3, 0, -kInf, kNan},
                                            {0, 0, kNan, kNan},
                                            {kNan, 1, kNan, kNan},
                                            {0x1p127F, 0x1p-100F, kInf, 0}}) {
    EXPECT_PRED2(SameFloat, OnFloats(kFloorDivide, a, b), quotient) << a << " // " << b;
    EXPECT_PRED2(SameFloat, OnFloats(kRemainder, a, b), rest) << a << " % " << b;
  }
}

TEST(Evaluate, AnIntegerComparesExactlyWithAFloat) {
  for (const int64_t a : AwkwardIntegers()) {
    std::vector<float> others = AwkwardFloats();
    others.push_back(static_cast<float>(a));
    for (const float b : others) {
      // A long double holds every i64 and every float.
      const long double wide = a;
      const float sign = std::isnan(b) ? kNan : (wide > b ? 1.0F : 0.0F) - (wide < b ? 1.0F : 0.0F);
      EXPECT_PRED2(SameFloat, Evaluate(kIntCompareToFloat, {.integer = a}, {.real = b}).real, sign)
          << a << " " << b;
    }
  }
}

TEST(Evaluate, IntegersCompareExactly) {
  const Scalar low = {.integer = kHighest - 1};
  const Scalar high = {.integer = kHighest};
  EXPECT_EQ(Evaluate(kIntEqual, low, high).real, 0);
  EXPECT_EQ(Evaluate(kIntNotEqual, low, high).real, 1);
  EXPECT_EQ(Evaluate(kIntLess, low, high).real, 1);
  EXPECT_EQ(Evaluate(kIntLessEqual, high, low).real, 0);
  EXPECT_EQ(Evaluate(kIntMaximum, low, high).integer, high.integer);
  EXPECT_EQ(Evaluate(kIntMinimum, low, high).integer, low.integer);
  EXPECT_EQ(Evaluate(kIntWhere, {.real = 1}, low, high).integer, low.integer);
}

TEST(Evaluate, FloatsTruncateAndSaturate) {
  struct Case {
    float x;
    int64_t i32, i64;
  };
  const std::vector<Case> cases = {{kNan, 0, 0},
                                   {-2.7F, -2, -2},
                                   {3e9F, 2147483647, 3000000000},
                                   {0x1p63F, 2147483647, kHighest},
                                   {-kInf, -2147483648, kLowest}};
  for (const auto& [x, i32, i64] : cases) {
    EXPECT_EQ(Evaluate(kFloatToI32, {.real = x}).integer, i32) << x;
    EXPECT_EQ(Evaluate(kFloatToI64, {.real = x}).integer, i64) << x;
  }
}

}  // namespace
}  // namespace halfpipe
