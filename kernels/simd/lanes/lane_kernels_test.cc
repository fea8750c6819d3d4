#include "kernels/simd/lanes/lane_kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <random>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/rounded_table.h"
#include "kernels/ops/testing.h"
#include "kernels/simd/lanes/variants.h"
#include "kernels/simd/non_temporal.h"
#include "kernels/simd/testing.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(LaneKernelsTest);

// Every length of tail and path through a loop, for vectors of up to 16 lanes.
constexpr std::array kCounts = {0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 27, 32, 63};

// Elements that start off any vector's alignment, between two guard regions. A sanitizer sees a
// read past the end of one that has no guard after it.
class Array {
 public:
  Array(DType dtype, int64_t count, bool guarded = true)
      : dtype_(dtype),
        count_(count),
        bytes_(kGuardBytes + count * SizeOf(dtype) + (guarded ? kGuardBytes : 0), kGuard) {}

  uint8_t* data(int64_t i = 0) { return bytes_.data() + kGuardBytes + i * SizeOf(dtype_); }

  Scalar Get(int64_t i) {
    if (dtype_ == DType::kF16) return {.real = static_cast<float>(At<Half>(i))};
    if (dtype_ == DType::kBf16) return {.real = static_cast<float>(At<BFloat16>(i))};
    if (dtype_ == DType::kF32) return {.real = At<float>(i)};
    if (dtype_ == DType::kBool) return {.real = At<uint8_t>(i) != 0 ? 1.0F : 0.0F};
    return {.integer = dtype_ == DType::kI32 ? At<int32_t>(i) : At<int64_t>(i)};
  }

  void Set(int64_t i, Scalar value) {
    if (dtype_ == DType::kF16) At<Half>(i) = Half(value.real);
    if (dtype_ == DType::kBf16) At<BFloat16>(i) = BFloat16(value.real);
    if (dtype_ == DType::kF32) At<float>(i) = value.real;
    if (dtype_ == DType::kBool) At<uint8_t>(i) = value.real != 0 ? 1 : 0;
    if (dtype_ == DType::kI32) At<int32_t>(i) = static_cast<int32_t>(value.integer);
    if (dtype_ == DType::kI64) At<int64_t>(i) = value.integer;
  }

  // Also compares the guards.
  testing::AssertionResult Equals(Array& want) {
    for (int64_t i = 0; i < count_; ++i) {
      const Scalar a = Get(i);
      const Scalar b = want.Get(i);
      if (!SameFloat(a.real, b.real) || a.integer != b.integer) {
        return testing::AssertionFailure()
               << "element " << i << " of " << count_ << " is " << a.real << "/" << a.integer
               << ", not " << b.real << "/" << b.integer;
      }
    }
    if (std::memcmp(bytes_.data(), want.bytes_.data(), kGuardBytes) != 0 ||
        std::memcmp(data(count_), want.data(count_), kGuardBytes) != 0) {
      return testing::AssertionFailure() << "wrote outside " << count_ << " elements";
    }
    return testing::AssertionSuccess();
  }

 private:
  static constexpr int64_t kGuardBytes = 136;
  static constexpr uint8_t kGuard = 0xa5;

  template <typename T>
  T& At(int64_t i) {
    return *reinterpret_cast<T*>(data(i));
  }

  DType dtype_;
  int64_t count_;
  std::vector<uint8_t> bytes_;
};

// The awkward values for a letter of a signature.
const std::vector<Scalar>& ValuesOf(char letter) {
  static const auto kValues = [] {
    std::array<std::vector<Scalar>, 3> values;
    values[0] = {{.real = 0}, {.real = 1}};
    for (const float x : AwkwardFloats()) values[1].push_back({.real = x});
    for (const int64_t x : AwkwardIntegers()) values[2].push_back({.integer = x});
    return values;
  }();
  return kValues[absl::string_view("bfi").find(letter)];
}

Array RandomArray(DType dtype, char letter, int64_t count, std::mt19937& random) {
  Array array(dtype, count, /*guarded=*/false);
  const std::vector<Scalar>& values = ValuesOf(letter);
  for (int64_t i = 0; i < count; ++i) array.Set(i, values[random() % values.size()]);
  return array;
}

DType LaneType(Lane lane) { return lane == Lane::kFloat ? DType::kF32 : DType::kI64; }

DType ElementType(Form form, Lane lane) {
  if (form == Form::kI32) return DType::kI32;
  if (form == Form::kBool) return DType::kBool;
  if (form == Form::kF16) return DType::kF16;
  return form == Form::kBf16 ? DType::kBf16 : LaneType(lane);
}

// The definition; or where that leaves room, what the plain kernel makes of a lane on its own.
Scalar Expected(Op op, LaneKernel plain, const std::array<Scalar, 3>& operands) {
  if (!IsApproximate(op)) return Evaluate(op, operands[0], operands[1], operands[2]);
  Scalar result;
  plain(&result.real, &operands[0].real, &operands[1].real, nullptr, 1);
  return result;
}

void ExpectDefinedResults(const Variant& variant, int64_t count, std::mt19937& random) {
  const OpInfo& info = InfoOf(variant.op);
  std::vector<Array> operands;
  std::array<const void*, 3> pointers = {};
  operands.reserve(pointers.size());
  for (int k = 0; k < info.arity(); ++k) {
    const Form form = variant.operands[k];
    operands.push_back(RandomArray(ElementType(form, info.lane(k)), info.signature[k],
                                   form == Form::kScalar ? 1 : count, random));
    pointers[k] = operands[k].data();
  }
  Array want(ElementType(variant.out, info.result_lane()), count);
  Array got = want;
  const LaneKernel plain = FindOpKernel(variant.op, Form::kLanes, {});
  for (int64_t i = 0; i < count; ++i) {
    std::array<Scalar, 3> lanes;
    for (int k = 0; k < info.arity(); ++k) {
      lanes[k] = operands[k].Get(variant.operands[k] == Form::kScalar ? 0 : i);
    }
    want.Set(i, Expected(variant.op, plain, lanes));
  }
  const LaneKernel kernel = FindOpKernel(variant.op, variant.out, variant.operands);
  ASSERT_NE(kernel, nullptr);
  kernel(got.data(), pointers[0], pointers[1], pointers[2], count);
  ASSERT_TRUE(got.Equals(want)) << info.id << " in forms " << testing::PrintToString(variant);
}

TEST_P(LaneKernelsTest, DispatchFollowsTheTarget) {
  EXPECT_EQ(InstructionSet(), hwy::TargetName(GetParam()));
  const LaneKernel here = FindOpKernel(Op::kAdd, Form::kLanes, {});
  hwy::SetSupportedTargetsForTest(HWY_STATIC_TARGET);
  EXPECT_EQ(FindOpKernel(Op::kAdd, Form::kLanes, {}) == here, GetParam() == HWY_STATIC_TARGET);
}

TEST_P(LaneKernelsTest, EveryVariantMatchesTheDefinition) {
  std::mt19937 random(1);
  for (const bool integer : {false, true}) {
    ForEachVariant(integer, [&](const Variant& variant) {
      for (const int count : kCounts) ExpectDefinedResults(variant, count, random);
    });
  }
}

TEST_P(LaneKernelsTest, EveryOperationMatchesTheDefinitionAtLength) {
  std::mt19937 random(2);
  for (const OpInfo& info : kOps) {
    ExpectDefinedResults({.op = info.op}, info.arity() == 1 ? 1000 : 10000, random);
  }
}

TEST_P(LaneKernelsTest, TrafficChangesNoResult) {
  constexpr int64_t kCount = 320;
  std::mt19937 random(8);
  const std::vector<const std::byte*> lines(37, reinterpret_cast<const std::byte*>(&random));
  Array operand = RandomArray(DType::kI64, 'i', kCount, random);
  for (const bool integer : {false, true}) {
    ForEachVariant(integer, [&](const Variant& variant) {
      const LaneKernel kernel = FindOpKernel(variant.op, variant.out, variant.operands);
      alignas(64) std::array<int64_t, kCount> plain = {};
      alignas(64) std::array<int64_t, kCount> streamed = {};
      kernel(plain.data(), operand.data(), operand.data(), operand.data(), kCount);
      kernel(streamed.data(), operand.data(), operand.data(), operand.data(), kCount,
             {lines, /*non_temporal=*/true});
      FinishNonTemporalCopies();
      ASSERT_TRUE(plain == streamed) << testing::PrintToString(variant);
    });
  }
}

// Awkward values send a whole vector to the scalar fmod, so these stay within the fast path.
TEST_P(LaneKernelsTest, RemaindersAreExactBesideAMultiple) {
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

TEST_P(LaneKernelsTest, FormsThatDoNotPayAreAbsent) {
  using enum Form;
  EXPECT_EQ(FindOpKernel(Op::kAdd, kLanes, {kF16, kBf16}), nullptr);
  EXPECT_EQ(FindOpKernel(Op::kAdd, kLanes, {kScalar, kScalar}), nullptr);
  EXPECT_EQ(FindOpKernel(Op::kIntAdd, kF16, {}), nullptr);
  EXPECT_EQ(FindLookupKernel(DType::kF16, kBf16, kF16), nullptr);
}

TEST_P(LaneKernelsTest, ResultsMayOverwriteAnOperandOfTheirSize) {
  constexpr int64_t kCount = 63;
  std::mt19937 random(3);
  for (const OpInfo& info : kOps) {
    const LaneKernel kernel = FindOpKernel(info.op, Form::kLanes, {});
    for (int shared = 0; shared < info.arity(); ++shared) {
      if (info.lane(shared) != info.result_lane()) continue;
      // All have room for lanes of either kind.
      std::vector<Array> in(3, Array(DType::kI64, kCount));
      for (int k = 0; k < info.arity(); ++k) {
        const DType dtype = LaneType(info.lane(k));
        std::memcpy(in[k].data(), RandomArray(dtype, info.signature[k], kCount, random).data(),
                    kCount * SizeOf(dtype));
      }
      Array want = in[shared];
      kernel(want.data(), in[0].data(), in[1].data(), in[2].data(), kCount);
      kernel(in[shared].data(), in[0].data(), in[1].data(), in[2].data(), kCount);
      EXPECT_TRUE(in[shared].Equals(want)) << info.id << " over operand " << shared;
    }
  }
}

TEST_P(LaneKernelsTest, FunctionsKeepTheirErrorBounds) {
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

TEST_P(LaneKernelsTest, Log10IsExactAtPowersOfTen) {
  const LaneKernel kernel = FindOpKernel(Op::kLog10, Form::kLanes, {});
  for (int exponent = -37; exponent <= 38; ++exponent) {
    const auto power = static_cast<float>(std::pow(10.0, exponent));
    float got = 0;
    kernel(&got, &power, nullptr, nullptr, 1);
    EXPECT_EQ(got, exponent);
  }
}

TEST_P(LaneKernelsTest, SmallPowersKeepTheBoundUpToOverflow) {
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

TEST_P(LaneKernelsTest, PowersKeepTheBoundForEveryFormula) {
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

TEST_P(LaneKernelsTest, WholePowersThatFitAreExact) {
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

TEST_P(LaneKernelsTest, SinusoidsKeepTheBoundBesideTheirZeros) {
  std::vector<float> angles;
  for (int quarter = 0; quarter < 70'000; ++quarter) {
    angles.push_back(static_cast<float>(quarter * std::numbers::pi / 2));
  }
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

TEST_P(LaneKernelsTest, Bf16ArithmeticRoundsTiesAndKeepsEveryNan) {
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

TEST_P(LaneKernelsTest, NeighborsDoNotChangeALane) {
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

void ExpectCopy(LaneKernel kernel, DType to, DType from, int64_t count, std::mt19937& random) {
  Array in = RandomArray(from, IsInteger(from) ? 'i' : 'f', count, random);
  Array want(to, count);
  Array got = want;
  for (int64_t i = 0; i < count; ++i) want.Set(i, in.Get(i));
  kernel(got.data(), in.data(), nullptr, nullptr, count);
  EXPECT_TRUE(got.Equals(want)) << DTypeName(from) << " to " << DTypeName(to);
}

TEST_P(LaneKernelsTest, LoadsAndStoresEveryType) {
  std::mt19937 random(6);
  for (const DType dtype : kAllDTypes) {
    for (const int count : kCounts) {
      ExpectCopy(FindLoadKernel(dtype), LaneType(LaneOf(dtype)), dtype, count, random);
      ExpectCopy(FindStoreKernel(dtype), dtype, LaneType(LaneOf(dtype)), count, random);
    }
  }
}

TEST_P(LaneKernelsTest, AnyByteButZeroLoadsAsTrue) {
  const std::array<uint8_t, 5> bytes = {0, 1, 2, 128, 255};
  std::array<float, 5> lanes = {};
  FindLoadKernel(DType::kBool)(lanes.data(), bytes.data(), nullptr, nullptr, bytes.size());
  EXPECT_EQ(lanes, (std::array<float, 5>{0, 1, 1, 1, 1}));
}

template <typename T>
void ExpectLookups(DType dtype, Form own, int64_t count, std::mt19937& random) {
  const uint16_t* table = RoundedTable(Op::kGelu, dtype);
  for (const Form out : {Form::kLanes, own}) {
    for (const Form in : {Form::kLanes, own}) {
      Array keys(ElementType(in, Lane::kFloat), count, /*guarded=*/false);
      Array want(ElementType(out, Lane::kFloat), count);
      Array got = want;
      for (int64_t i = 0; i < count; ++i) {
        const auto key = static_cast<uint16_t>(i == 0 ? 0xffff : random());
        keys.Set(i, {.real = static_cast<float>(T::FromBits(key))});
        want.Set(i, {.real = static_cast<float>(T::FromBits(table[key]))});
      }
      FindLookupKernel(dtype, out, in)(got.data(), keys.data(), table, nullptr, count);
      EXPECT_TRUE(got.Equals(want)) << DTypeName(dtype);
    }
  }
}

TEST_P(LaneKernelsTest, LooksUpInEveryForm) {
  std::mt19937 random(7);
  for (const int count : {0, 1, 7, 8, 27, 512, 1500}) {
    ExpectLookups<Half>(DType::kF16, Form::kF16, count, random);
    ExpectLookups<BFloat16>(DType::kBf16, Form::kBf16, count, random);
  }
}

}  // namespace
}  // namespace halfpipe::simd
