#include "kernels/cpu/cpu_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/lowering.h"
#include "kernels/cpu/testing.h"
#include "kernels/runtime/testing/device_suite.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

DeviceUnderTest CpuUnderTest(const std::string& name, int threads, int random_programs) {
  return {.name = name,
          .make = [threads] { return MakeCpuDevice(threads); },
          .random_programs = random_programs,
          .keeps_bits_in_company = true};
}

INSTANTIATE_TEST_SUITE_P(Cpu, DeviceSuite,
                         testing::Values(CpuUnderTest("OneThread", 1, 100),
                                         CpuUnderTest("ThreeThreads", 3, 600)),
                         testing::PrintToStringParamName());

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

TEST_P(CpuProducts, GiveFewRowsTheBitsOfManyInEitherLayout) {
  std::minstd_rand random(2);
  for (int round = 0; round < 78; ++round) {
    const int64_t rows = 1 + round / 6;
    const int64_t columns = 16 + random() % 150;
    const int64_t depth = 16 + random() % 150;
    const DType dtype = std::array{kF16, kBf16, kF32}[round % 3];
    const bool turned = round % 2 == 0;
    SCOPED_TRACE(absl::StrCat(rows, " x ", columns, " x ", depth, " ", DTypeName(dtype)));
    const NamedTensors inputs = {
        {"x", RandomReals({dtype, {41, depth}}, 1)},
        {"w", RandomReals({dtype, turned ? Shape{columns, depth} : Shape{depth, columns}}, 2)}};
    const std::string times_w = turned ? " @ w.T)" : " @ w)";
    const Tensor all = Compute("f32(x" + times_w, inputs, 1);
    for (const int64_t streams : {1, 16}) {
      simd::SetPreferredStreamsForTest(streams);
      const Tensor few = Compute(absl::StrCat("f32(x[:", rows, "]", times_w), inputs, 1);
      EXPECT_EQ(FirstDifference(few, all.Slice(0, {rows, columns})), "") << streams << " streams";
    }
  }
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

TEST_P(CpuProducts, GiveASmallMatrixTheSameBitsInABatch) {
  std::minstd_rand random(3);
  for (int round = 0; round < 30; ++round) {
    const auto size = [&]() -> int64_t { return 1 + random() % (round % 2 == 0 ? 8 : 40); };
    const int64_t count = 2 + random() % 40;
    const int64_t m = size();
    const int64_t n = size();
    const int64_t k = size();
    const DType dtype = std::array{kF16, kBf16, kF32}[round % 3];
    const NamedTensors inputs = {{"a", RandomReals({dtype, {2, count, m, k}}, 1)},
                                 {"b", RandomReals({dtype, {2, count, n, k}}, 2)},
                                 {"c", RandomReals({dtype, {m, n}}, 3)}};
    const char* b = std::array{"b", "b[:, :1]", "b[:1]", "b[:, ::-1]", "b[..., ::-1]"}[round % 5];
    const std::string more = round % 4 < 2 ? "" : " + c";
    SCOPED_TRACE(absl::StrCat(count, " of ", m, " x ", n, " x ", k, " with ", b, more));
    const Tensor all = Compute(absl::Substitute("f32(a @ $0.mT$1)", b, more), inputs);
    for (const int64_t index : {int64_t{0}, count / 2, count - 1}) {
      const std::string alone =
          absl::Substitute("f32(a[1, $2] @ ($0 + 0 * b)[1, $2].mT$1)", b, more, index);
      EXPECT_EQ(FirstDifference(Compute(alone, inputs), all.Slice((count + index) * m * n, {m, n})),
                "");
    }
  }
}

TEST(Cpu, SumsLandInTheirPlaceWithinAWiderResult) {
  const NamedTensors inputs = {{"a", RandomIntegers({kF32, {3, 50, 700}}, 1)},
                               {"b", RandomIntegers({kF32, {3, 700, 160}}, 2)}};
  ExpectAsInterpreted("concat([a[..., :5], a @ b, a[..., :3]], axis=-1)", inputs);
  ExpectAsInterpreted("transpose(a[:, :2] @ b, [1, 0, 2])", inputs);
  ExpectAsInterpreted("(a @ b)[:, ::-1]", inputs);
}

TEST(Cpu, ALongTapeMakesForSmallTiles) {
  const NamedTensors inputs = {{"x", RandomReals({kF32, {4096, 128}}, 1)}};
  for (const char* pattern : {"e = x\n$0\nreturn e", "e = x\n$0\ny = sum(e, axis=0)\nreturn y",
                              "e = x[:, :2] @ x[:2]\n$0\nreturn e"}) {
    const Job job =
        MakeJob(absl::Substitute(pattern, "for i in range(200):\n  e = asinh(e) + 1"), inputs)
            .value();
    CompileMeter meter;
    const cpu::LoweredPlan lowered =
        cpu::Lower(*job.plan, /*base=*/nullptr, /*threads=*/1, {}, meter).value();
    for (size_t stage = 0; stage < lowered.stages.size(); ++stage) {
      for (const cpu::LoweredStage::Pass& pass : lowered.stages[stage].passes) {
        const int64_t tiles =
            pass.kernel->TileCount({0, job.plan->stages[stage].rows * pass.step_rows}, pass.pass);
        EXPECT_LT(pass.kernel->needs().seconds / static_cast<double>(tiles), 0.0125) << pattern;
      }
    }
  }
}

TEST(Cpu, StepsThatDifferOnlyInTheirBuffersShareAKernel) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF32, {5, 8}}, 1)},
                               {"a", RandomIntegers({kF32, {8, 8}}, 2)},
                               {"b", RandomIntegers({kF32, {8, 8}}, 3)},
                               {"half", RandomIntegers({kF16, {8, 8}}, 4)}};
  const char* text = "p, q, r, s, t = x @ a + 1, x @ b + 1, x @ b.T + 1, x @ half + 1, -x @ a + 2";
  const Job job = MakeJob(text, inputs).value();
  CompileMeter meter;
  std::set<const cpu::Kernel*> kernels;
  const cpu::LoweredPlan lowered =
      cpu::Lower(*job.plan, /*base=*/nullptr, /*threads=*/1, {}, meter).value();
  for (const cpu::LoweredStep& step : lowered.steps) kernels.insert(step.kernel.get());
  EXPECT_EQ(kernels.size(), lowered.steps.size() - 1);
  const NamedTensors got = RunJob(*MakeCpuDevice(1), job).value();
  const NamedTensors want = InterpretProgram(text, inputs).value();
  for (const auto& [name, output] : want)
    EXPECT_EQ(FirstDifference(got.at(name), output), "") << name;
}

TEST(Cpu, ManyThreadsDoNotMakeAJobBriefForOne) {
  const Job job = MakeJob("y = x + 1", {{"x", RandomReals({kF32, {700000}}, 1)}}).value();
  CompileMeter meter;
  const double alone = cpu::Lower(*job.plan, /*base=*/nullptr, /*threads=*/1, {}, meter)->seconds;
  const Device::Estimate shared = MakeCpuDevice(64)->EstimateJob(job);
  EXPECT_LT(shared.seconds, alone / 8);
  EXPECT_DOUBLE_EQ(shared.one_thread_seconds, alone);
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
