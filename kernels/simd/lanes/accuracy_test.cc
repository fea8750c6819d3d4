// The error of each function's vector body.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/testing.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(AccuracyTest);

// Awkward values send a whole vector to the scalar fmod, so these stay within the fast path.
TEST_P(AccuracyTest, RemaindersAreExactBesideAMultiple) {
  std::mt19937 random(4);
  std::vector<float> as;
  std::vector<float> bs;
  for (int i = 0; i < 20'000; ++i) {
    const float b = std::ldexp(std::uniform_real_distribution(1.0F, 2.0F)(random), i % 240 - 140);
    const float multiple = b * static_cast<float>(random() % (2U << i % 22));
    const float a = std::nextafter(multiple, std::array{0.0F, multiple, kInf}[random() % 3]);
    as.push_back(random() % 2 == 0 ? a : -a);
    bs.push_back(random() % 2 == 0 ? b : -b);
  }
  std::vector<float> got(as.size());
  for (const Op op : {Op::kFloorDivide, Op::kRemainder}) {
    FindOpKernel(op, Form::kLanes, {})(got.data(), as.data(), bs.data(), nullptr, std::ssize(as));
    for (size_t i = 0; i < as.size(); ++i) {
      if (!SameFloat(got[i], Evaluate(op, {.real = as[i]}, {.real = bs[i]}).real)) {
        FAIL() << InfoOf(op).id << " of " << as[i] << " and " << bs[i] << " is not " << got[i];
      }
    }
  }
}

// So do awkward integers with a whole chunk. These lie around the largest that take the fast path.
TEST_P(AccuracyTest, QuotientsAreExactBesideAMultiple) {
  std::mt19937_64 random(5);
  for (const int bits : {4, 31, 50, 51, 52, 54}) {
    std::vector<int64_t> as;
    std::vector<int64_t> bs;
    for (int i = 0; i < 1000; ++i) {
      const auto b = static_cast<int64_t>(random() >> (63 - random() % (bits - 1)));
      const auto near = static_cast<int64_t>(random() >> (64 - bits));
      const int64_t a = (b == 0 ? near : near / b * b) - i % 2;
      as.push_back(random() % 2 == 0 ? a : -a);
      bs.push_back(random() % 2 == 0 ? b : -b);
    }
    std::vector<int64_t> got(as.size());
    for (const Op op : {Op::kIntFloorDivide, Op::kIntRemainder}) {
      FindOpKernel(op, Form::kLanes, {})(got.data(), as.data(), bs.data(), nullptr, std::ssize(as));
      for (size_t i = 0; i < as.size(); ++i) {
        ASSERT_EQ(got[i], Evaluate(op, {.integer = as[i]}, {.integer = bs[i]}).integer)
            << as[i] << " and " << bs[i];
      }
    }
  }
}

TEST_P(AccuracyTest, FunctionsKeepTheirErrorBounds) {
  std::vector<float> as = AccuracySamples(3);
  std::vector<float> bs = AccuracySamples(4);
  for (const float a : AwkwardFloats()) {
    for (const float b : AwkwardFloats()) {
      as.push_back(a);
      bs.push_back(b);
    }
  }
  std::vector<float> got(as.size());
  for (const OpInfo& info : kOps) {
    if (!IsApproximate(info.op)) continue;
    FindOpKernel(info.op, Form::kLanes, {})(got.data(), as.data(), bs.data(), nullptr,
                                            std::ssize(as));
    for (size_t i = 0; i < as.size(); ++i) {
      if (!IsWithinBound(info.op, got[i], ExactResult(info.op, as[i], bs[i]))) {
        ADD_FAILURE() << info.id << " of " << as[i] << " (and " << bs[i] << ") is not " << got[i];
        break;
      }
    }
  }
}

TEST_P(AccuracyTest, Log10IsExactAtPowersOfTen) {
  const LaneKernel kernel = FindOpKernel(Op::kLog10, Form::kLanes, {});
  for (int exponent = -37; exponent <= 38; ++exponent) {
    const auto power = static_cast<float>(std::pow(10.0, exponent));
    float got = 0;
    kernel(&got, &power, nullptr, nullptr, 1);
    EXPECT_EQ(got, exponent);
  }
}

TEST_P(AccuracyTest, SmallPowersKeepTheBoundUpToOverflow) {
  std::vector<float> bases = AccuracySamples(8);
  for (const float edge : {0x1p64F, 6981463572480.0F, -6981463572480.0F}) {
    for (int step = -4; step <= 4; ++step) bases.push_back(edge * (1 + step * 0x1p-24F));
  }
  const LaneKernel kernel = FindOpKernel(Op::kPow, Form::kLanes, {Form::kLanes, Form::kScalar});
  std::vector<float> got(bases.size());
  for (const float exponent : {2.0F, 3.0F}) {
    kernel(got.data(), bases.data(), &exponent, nullptr, std::ssize(bases));
    for (size_t i = 0; i < bases.size(); ++i) {
      ASSERT_TRUE(IsWithinBound(Op::kPow, got[i], ExactResult(Op::kPow, bases[i], exponent)))
          << bases[i] << " ** " << exponent << " is not " << got[i];
    }
  }
}

TEST_P(AccuracyTest, PowersKeepTheBoundForEveryFormula) {
  std::mt19937 random(9);
  const LaneKernel kernel = FindOpKernel(Op::kPow, Form::kLanes, {});
  std::vector<float> as;
  std::vector<float> bs;
  for (const float x : AccuracySamples(9)) {
    // The last exponent takes the result anywhere in the range of f32, and a little beyond.
    const float reach = std::uniform_real_distribution(-155.0F, 132.0F)(random);
    const std::array exponents = {0.5F, -0.5F, -1.0F, -2.0F,
                                  2.0F, 7.0F,  -4.0F, reach / std::log2(std::abs(x))};
    as.insert(as.end(), {x, 2});
    bs.insert(bs.end(), {exponents[random() % exponents.size()], x});
  }
  std::vector<float> got(as.size());
  kernel(got.data(), as.data(), bs.data(), nullptr, std::ssize(as));
  for (size_t i = 0; i < as.size(); ++i) {
    float alone = 0;
    kernel(&alone, &as[i], &bs[i], nullptr, 1);
    if (!IsWithinBound(Op::kPow, got[i], ExactResult(Op::kPow, as[i], bs[i])) ||
        !SameFloat(alone, got[i])) {
      FAIL() << as[i] << " ** " << bs[i] << " is not " << got[i] << ", or alone " << alone;
    }
  }
}

TEST_P(AccuracyTest, WholePowersThatFitAreExact) {
  const LaneKernel kernel = FindOpKernel(Op::kPow, Form::kLanes, {});
  for (int whole = -40; whole <= 40; ++whole) {
    const auto base = static_cast<float>(whole);
    float want = 1;
    for (int times = 0; times < 24 && std::abs(want) < 0x1p24F; ++times, want *= base) {
      const auto exponent = static_cast<float>(times);
      float got = 0;
      kernel(&got, &base, &exponent, nullptr, 1);
      ASSERT_EQ(got, want) << base << " ** " << exponent;
    }
  }
}

TEST_P(AccuracyTest, SinusoidsKeepTheBoundBesideTheirZeros) {
  std::vector<float> angles(70'000);
  for (int quarter = 0; float& angle : angles)
    angle = static_cast<float>(quarter++ * std::numbers::pi / 2);
  std::vector<float> got(angles.size());
  for (const Op op : {Op::kSin, Op::kCos}) {
    FindOpKernel(op, Form::kLanes, {})(got.data(), angles.data(), nullptr, nullptr,
                                       std::ssize(got));
    EXPECT_EQ(got[0], op == Op::kCos ? 1 : 0);
    for (size_t i = 0; i < got.size(); ++i) {
      if (!IsWithinBound(op, got[i], ExactResult(op, angles[i], 0)) || std::abs(got[i]) > 1) {
        FAIL() << InfoOf(op).id << " of " << angles[i] << " is not " << got[i];
      }
    }
  }
}

TEST_P(AccuracyTest, Bf16ArithmeticRoundsTiesAndKeepsEveryNan) {
  std::vector<BFloat16> a(65536);
  std::vector<BFloat16> got(a.size());
  for (size_t i = 0; i < a.size(); ++i) a[i] = BFloat16::FromBits(i);
  const std::vector b(a.size(), BFloat16(1.5));
  FindOpKernel(Op::kMultiply, Form::kBf16, {Form::kBf16, Form::kBf16})(
      got.data(), a.data(), b.data(), nullptr, std::ssize(a));
  for (size_t i = 0; i < a.size(); ++i) {
    if (!SameFloat(static_cast<float>(got[i]), static_cast<float>(a[i] * b[i]))) FAIL() << a[i];
  }
}

TEST_P(AccuracyTest, NeighborsDoNotChangeALane) {
  const std::vector<float> in = AccuracySamples(5);
  std::vector<float> together(2000);
  for (const OpInfo& info : kOps) {
    if (!IsApproximate(info.op)) continue;
    const LaneKernel kernel = FindOpKernel(info.op, Form::kLanes, {});
    kernel(together.data(), in.data(), in.data() + 1, nullptr, std::ssize(together));
    for (size_t i = 0; i < together.size(); ++i) {
      float alone = 0;
      kernel(&alone, &in[i], &in[i + 1], nullptr, 1);
      if (!SameFloat(alone, together[i])) FAIL() << info.id << " of " << in[i];
    }
  }
}

}  // namespace
}  // namespace halfpipe::simd
