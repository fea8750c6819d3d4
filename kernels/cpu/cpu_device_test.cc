#include "kernels/cpu/cpu_device.h"

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/device/testing/device_suite.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

INSTANTIATE_TEST_SUITE_P(
    Cpu, DeviceSuite,
    testing::Values(DeviceUnderTest{"OneThread", [] { return MakeCpuDevice(1); }, 100},
                    DeviceUnderTest{"ThreeThreads", [] { return MakeCpuDevice(3); }, 600}),
    testing::PrintToStringParamName());

Tensor Compute(const std::string& expression, const NamedTensors& inputs = {}, int threads = 2) {
  const absl::StatusOr<NamedTensors> outputs =
      RunProgram(*MakeCpuDevice(threads), "y = " + expression, inputs, Delivery::kStream);
  EXPECT_TRUE(outputs.ok()) << outputs.status();
  return outputs.ok() ? outputs->at("y") : Tensor();
}

void ExpectAsInterpreted(const std::string& expression, const NamedTensors& inputs) {
  EXPECT_EQ(FirstDifference(Compute(expression, inputs),
                            InterpretProgram("y = " + expression, inputs).value().at("y")),
            "")
      << expression;
}

HP_TEST_ON_EVERY_TARGET(CpuProducts);

TEST_P(CpuProducts, MatchTheInterpreterForRandomShapes) {
  std::minstd_rand random(1);
  const auto size = [&](int64_t most) -> int64_t { return 1 + random() % (1 + random() % most); };
  for (int round = 0; round < 36; ++round) {
    const int64_t m = size(round % 4 == 0 ? 400 : 20);
    const int64_t n = size(150);
    const int64_t k = size(round % 4 == 1 ? 700 : 70);
    const DType dtype = std::array{kF16, kBf16, kF32}[round % 3];
    const bool turn_a = random() % 2 == 0;
    const bool turn_b = random() % 2 == 0;
    SCOPED_TRACE(absl::StrCat(m, " x ", n, " x ", k, " ", DTypeName(dtype)));
    ExpectAsInterpreted(absl::StrCat("f32(a", turn_a ? ".T" : "", " @ b", turn_b ? ".T)" : ")"),
                        {{"a", RandomIntegers({dtype, turn_a ? Shape{k, m} : Shape{m, k}}, 1)},
                         {"b", RandomIntegers({dtype, turn_b ? Shape{n, k} : Shape{k, n}}, 2)}});
  }
}

TEST_P(CpuProducts, GiveARowTheSameBitsInAnyCompany) {
  // The depth spans three chains, which are tiles of their own only when the result is small.
  const NamedTensors inputs = {{"x", RandomReals({kF16, {70, 8200}}, 1)},
                               {"w", RandomReals({kF16, {67, 8200}}, 2)}};
  const Tensor all = Compute("f32(x @ w.T)", inputs);
  for (const int64_t rows : {1, 2, 7}) {
    const Tensor some = Compute(absl::StrCat("f32(x[3:", 3 + rows, "] @ w.T)"), inputs, 3);
    EXPECT_EQ(FirstDifference(some, all.Slice(3 * 67, {rows, 67})), "") << rows << " rows";
  }
  EXPECT_EQ(FirstDifference(Compute("f32(w @ x[5])", inputs, 1), all.Slice(5 * 67, {67})), "");
}

TEST_P(CpuProducts, GiveDotProductsTheBitsOfAMatrix) {
  const NamedTensors deep = {{"x", RandomReals({kF16, {3, 45'000}}, 1)}};
  const Tensor all = Compute("f32(x @ x.T)", deep);
  EXPECT_EQ(FirstDifference(Compute("f32(x[1] @ x[2])", deep), all.Slice(5, {})), "");
  EXPECT_EQ(FirstDifference(Compute("f32(x[2] @ x[1:].T)", deep), all.Slice(7, {2})), "");

  const NamedTensors many = {{"x", RandomReals({kBf16, {37, 300}}, 2)}};
  EXPECT_EQ(
      FirstDifference(Compute("f32(x[:, None] @ x[::-1, :, None])[:, 0]", many),
                      Compute("take_along_axis(f32(x @ x.T), 36 - arange(37)[:, None])", many)),
      "");
}

TEST(Cpu, GivesAReductionTheSameBitsInAnyLayoutAndCompany) {
  for (const int64_t length : {5, 700, 20'000}) {
    const Tensor x = RandomReals({kF32, {40, length}}, 1);
    const Tensor sums = Compute("sum(exp(x), axis=1)", {{"x", x}});
    const Tensor turned = Compute("x.T", {{"x", x}});
    EXPECT_EQ(FirstDifference(Compute("sum(exp(x), axis=0)", {{"x", turned}}, 3), sums), "");
    EXPECT_EQ(FirstDifference(Compute("sum(exp(x[7]))", {{"x", x}}, 1), sums.Slice(7, {})), "");
  }
}

TEST(Cpu, LongSumsDoNotStall) {
  EXPECT_EQ(Compute("sum(ones([2 ** 25 + 8]))").ValueAt(0), (1 << 25) + 8);
  EXPECT_EQ(Compute("ones([2 ** 24 + 8]) @ ones([2 ** 24 + 8])").ValueAt(0), (1 << 24) + 8);
}

TEST(Cpu, BandsMayCutRowsAndMatrices) {
  ExpectAsInterpreted("a + b.T", {{"a", RandomIntegers({kF32, {3, 100'001}}, 1)},
                                  {"b", RandomIntegers({kF32, {100'001, 3}}, 2)}});
  ExpectAsInterpreted("max(a @ b, axis=-1)", {{"a", RandomIntegers({kF32, {3, 301, 2}}, 1)},
                                              {"b", RandomIntegers({kF32, {3, 2, 700}}, 2)}});
}

TEST(Cpu, RanksMoreThanOneTileCanSort) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF32, {2, 140'001}}, 1, 500)}};
  ExpectAsInterpreted("topk(x, 70000)[1]", inputs);
  ExpectAsInterpreted("topk(i32(x[0]), 140001)[0]", inputs);
}

int64_t PeakMebibytes(const std::string& text, const InputTypes& types) {
  NamedTensors inputs;
  for (const auto& [name, type] : types) inputs[name] = Tensor(type, nullptr);
  return MakeCpuDevice(2)->EstimateJob(MakeJob(text, inputs).value()).host_bytes >> 20;
}

TEST(Cpu, PassesLargeTemporariesBandByBand) {
  const InputTypes types = {{"x", {kF16, {32768, 64}}},
                            {"w", {kF16, {64, 64}}},
                            {"experts", {kF16, {8, 64, 16384}}},
                            {"ids", {kI64, {32768}}}};
  for (const char* text : {
           "y = softmax(x @ x.T) @ (x @ w)",
           "y = max(reshape(x, [256, 128, 64]) @ experts[0], axis=[1, 2])",
           "y = x[:512, None] @ experts[ids[:512]]",
           "y = -mean(take_along_axis(log_softmax(x @ x.T), ids[:, None]))",
           R"(i = arange(32768)
bias = w[0][i64(log(abs(i[:, None] - i) + 1.0))]
h = softmax(x @ x.T + bias) @ x
y = softmax(h @ h.T + bias) @ h)",
       }) {
    EXPECT_LT(PeakMebibytes(text, types), 64) << text;
  }
  // Only the result is held, in 16 bits.
  EXPECT_EQ(PeakMebibytes("y = concat([x, x[:1] @ w])", types), 4);
}

TEST(Cpu, NeverHoldsAMatrixOfScores) {
  EXPECT_LT(PeakMebibytes("s, i = topk((q @ corpus.T) * 0.5, 10); return s, i",
                          {{"q", {kF16, {32, 384}}}, {"corpus", {kF16, {2'000'000, 384}}}}),
            1);
  const TensorType heads{kF16, {4, 16384, 64}};
  EXPECT_LT(PeakMebibytes("y = softmax(q @ k.mT) @ v", {{"q", heads}, {"k", heads}, {"v", heads}}),
            64);
}

}  // namespace
}  // namespace halfpipe
