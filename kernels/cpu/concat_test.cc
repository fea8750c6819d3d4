// Loading a concat part by part gives the bits that copying it first does.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <limits>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/concat_cases.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

std::vector<Tensor> Plainly(const Job& job) { return RunToEnd(*MakeCpuDevice(1), job).value(); }

void ExpectBits(const Tuning& tuning, const Job& loading, const std::vector<Tensor>& want) {
  const std::vector<Tensor> got = RunToEnd(*MakeCpuDevice(2, tuning), loading, 2).value();
  ASSERT_EQ(got.size(), want.size());
  for (size_t index = 0; index < got.size(); ++index) {
    ASSERT_EQ(FirstDifference(got[index], want[index]), "");
    ASSERT_EQ(std::memcmp(got[index].data(), want[index].data(), got[index].type().bytes()), 0)
        << "a zero has the wrong sign";
  }
}

HP_TEST_ON_EVERY_TARGET(Concats);

TEST_P(Concats, GiveTheBitsOfACopyInEveryKindOfStep) {
  constexpr uint64_t kCases = 240;
  std::set<std::string> seams;
  std::minstd_rand random(1);
  for (uint64_t seed = 0; seed < kCases && !HasFailure(); ++seed) {
    const ConcatCase each = ConcatCase::Random(seed, {.long_axes = true});
    Tuning tuning;
    if (random() % 2 == 0) {
      tuning = {AllStrategies()[random() % AllStrategies().size()]->name(), random() % 4 == 0};
    }
    simd::SetPreferredStreamsForTest(random() % 2 == 0 ? 1 : 16);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", strategy '" << tuning.strategy << "'\n"
                                    << each.Describe());
    const Job loading = each.Loading();
    const Job copying = each.Copying();
    ASSERT_TRUE(SeamsIn(*copying.plan).empty());
    seams.merge(SeamsIn(*loading.plan));
    ExpectBits(tuning, loading, Plainly(copying));
  }
  EXPECT_EQ(seams, EveryKindOfSeam());
}

TEST_P(Concats, KeepTheSignsOfZerosAndNansInPartsThatAMapComputes) {
  constexpr uint64_t kCases = 120;
  constexpr std::array kValues = {std::numeric_limits<double>::quiet_NaN(), 0.0, -0.0, 0.3, -1.7};
  std::minstd_rand random(1);
  for (uint64_t seed = 0; seed < kCases && !HasFailure(); ++seed) {
    ConcatCase each = ConcatCase::OfComputedParts(seed);
    for (auto& [name, input] : each.inputs) {
      if (!IsFloat(input.dtype())) continue;
      // The bits are unspecified where two NaNs meet, and where one is stored in 16 bits.
      const size_t first = name == "x0" && input.dtype() == kF32 ? 0 : 1;
      std::vector<double> values(input.elements());
      for (double& value : values) value = kValues[first + random() % (kValues.size() - first)];
      input = Tensor::FromValues(input.type(), values).value();
    }
    SCOPED_TRACE(testing::Message() << "seed " << seed << "\n" << each.Describe());
    ExpectBits({}, each.Loading(), Plainly(each.Copying()));
  }
}

// Seams in the middle of a chain, at its end, and several in one.
TEST_P(Concats, ContinueTheChainsOfEveryStrategyAcrossK) {
  const NamedTensors inputs = {{"a", RandomReals({kBf16, {3, 8300}}, 1)},
                               {"b", RandomReals({kBf16, {8300, 70}}, 2)},
                               {"t", RandomReals({kBf16, {70, 8300}}, 3)}};
  const std::string rows = "concat([a[:, :4096], a[:, 4096:4101], a[:, 4101:]], axis=1)";
  for (const std::string& product :
       {rows + " @ concat([b[:1001], b[1001:8000], b[8000:]])",
        rows + " @ concat([t[:, :77], t[:, 77:]], axis=1).T",
        rows + " @ concat([b[:5000], t.T[5000:]])", "b.T @ " + rows + ".T", "t @ " + rows + ".T"}) {
    const ConcatCase each{"y = f32(" + product + ")", inputs};
    ASSERT_FALSE(SeamsIn(*each.Loading().plan).empty()) << product;
    const std::vector<Tensor> want = Plainly(each.Copying());
    for (const Strategy* strategy : AllStrategies()) {
      SCOPED_TRACE(product + " by " + strategy->name());
      for (const bool splits : {false, true}) {
        ExpectBits({strategy->name(), splits}, each.Loading(), want);
      }
    }
  }
}

TEST(Concat, IsMultipliedAsItsLargestPartWouldBe) {
  const NamedTensors inputs = {{"q", Tensor({kF16, {2, 384}}, nullptr)},
                               {"base", Tensor({kF16, {100'000, 384}}, nullptr)},
                               {"odd", Tensor({kF16, {384, 100}}, nullptr)}};
  const auto algorithms = [&](const std::string& text) {
    return MakeCpuDevice(2)->Algorithms(*MakeJob(text, inputs)->plan);
  };
  EXPECT_EQ(algorithms("q @ concat([odd.T, base]).T"), algorithms("q @ base.T"));
}

}  // namespace
}  // namespace halfpipe::cpu
