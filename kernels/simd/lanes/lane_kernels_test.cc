#include "kernels/simd/lanes/lane_kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/rounded_table.h"
#include "kernels/ops/testing.h"
#include "kernels/simd/lanes/byte_kernels.h"
#include "kernels/simd/lanes/run_kernel.h"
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
    if (dtype_ == DType::kU8) return {.integer = At<uint8_t>(i)};
    if (dtype_ == DType::kI8) return {.integer = At<int8_t>(i)};
    return {.integer = dtype_ == DType::kI32 ? At<int32_t>(i) : At<int64_t>(i)};
  }

  void Set(int64_t i, Scalar value) {
    if (dtype_ == DType::kF16) At<Half>(i) = Half(value.real);
    if (dtype_ == DType::kBf16) At<BFloat16>(i) = BFloat16(value.real);
    if (dtype_ == DType::kF32) At<float>(i) = value.real;
    if (dtype_ == DType::kBool) At<uint8_t>(i) = value.real != 0 ? 1 : 0;
    if (IsByte(dtype_)) At<uint8_t>(i) = static_cast<uint8_t>(value.integer);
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
    if (form == Form::kScalar && info.lane(k) == Lane::kInteger && variant.Count(Form::kI32) > 0) {
      operands[k].Set(0, {.integer = static_cast<int32_t>(operands[k].Get(0).integer)});
    }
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

// Applies one link with the kernel of its operation. `others` are the link's other operands.
void ApplyAlone(const Run::Link& link, Array& value, std::span<Array> others, int64_t count) {
  std::vector<Array> operands;
  for (size_t k = 0; k < others.size(); ++k) {
    Array& lanes = operands.emplace_back(DType::kF32, count);
    for (int64_t i = 0; i < count; ++i)
      lanes.Set(i, others[k].Get(link.forms[k] == Form::kScalar ? 0 : i));
  }
  if (link.side != Run::Link::Side::kBoth)
    operands.insert(operands.begin() + static_cast<int>(link.side), value);
  operands.resize(3, value);
  FindOpKernel(link.op, Form::kLanes, {})(value.data(), operands[0].data(), operands[1].data(),
                                          operands[2].data(), count);
}

TEST_P(LaneKernelsTest, ARunGivesTheBitsOfItsOperations) {
  const RunKernel kernel = FindRunKernel();
  ASSERT_EQ(kernel == nullptr, ReductionLanes(64) < 8);
  std::mt19937 random(10);
  constexpr std::array kForms = {Form::kLanes, Form::kF16, Form::kBf16, Form::kScalar};
  for (int round = 0; kernel != nullptr && round < 400; ++round) {
    const int64_t count = 1 + random() % 320;
    simd::Run run{.first = kForms[random() % 3], .out = kForms[random() % 3]};
    std::vector<Array> operands;
    operands.reserve(simd::Run::kMostOperands);
    std::vector<const void*> addresses;
    const auto add_operand = [&](Form form) -> Array& {
      operands.push_back(RandomArray(ElementType(form, Lane::kFloat), 'f',
                                     form == Form::kScalar ? 1 : count, random));
      addresses.push_back(operands.back().data());
      return operands.back();
    };
    Array& first = add_operand(run.first);
    Array value(DType::kF32, count);
    for (int64_t i = 0; i < count; ++i) value.Set(i, first.Get(i));
    while (run.length < 1 + round % 3) {
      simd::Run::Link link{kOps[random() % kOps.size()].op};
      // Logic on floats other than 0 and 1 would show the bits of a NaN, which are not defined.
      if (!CanJoinRun(link.op) || (IsLogicOp(link.op) && run.length > 0)) continue;
      const int arity = InfoOf(link.op).arity();
      const bool squares = link.op == Op::kMultiply && random() % 2 == 0;
      link.side = squares ? simd::Run::Link::Side::kBoth
                          : static_cast<simd::Run::Link::Side>(random() % arity);
      const int others = squares ? 0 : arity - 1;
      for (int k = 0; k < others; ++k) add_operand(link.forms[k] = kForms[random() % 4]);
      ApplyAlone(link, value, std::span(operands).last(others), count);
      run.links[run.length++] = link;
    }
    Array want(ElementType(run.out, Lane::kFloat), count);
    Array got = want;
    for (int64_t i = 0; i < count; ++i) want.Set(i, value.Get(i));
    kernel(got.data(), run, addresses.data(), count);
    ASSERT_TRUE(got.Equals(want)) << "round " << round;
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

TEST_P(LaneKernelsTest, ConvertsBytes) {
  std::mt19937 random(7);
  for (const DType byte : {DType::kU8, DType::kI8}) {
    for (const int count : kCounts) {
      ExpectCopy(FindByteKernel(byte, DType::kI32), DType::kI32, byte, count, random);
      ExpectCopy(FindByteKernel(DType::kI32, byte), byte, DType::kI32, count, random);
      for (const DType dtype : {DType::kF16, DType::kBf16, DType::kF32}) {
        Array in(byte, count);
        Array want(dtype, count);
        Array got = want;
        for (int i = 0; i < count; ++i) {
          in.Set(i, {.integer = 255 - 7 * i});
          want.Set(i, {.real = static_cast<float>(in.Get(i).integer)});
        }
        FindByteKernel(byte, dtype)(got.data(), in.data(), nullptr, nullptr, count);
        EXPECT_TRUE(got.Equals(want)) << DTypeName(byte) << " to " << DTypeName(dtype);
      }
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
