#include "server/engine/profile/call_profile.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/jobs.h"
#include "server/engine/testing/engine_test.h"
#include "server/schedule/batcher.h"

namespace halfpipe {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class CallProfileTest : public EngineTest {
 protected:
  void SetUp() override { StartEngine(); }

  // Over `x`, an f16[rows, 8].
  std::vector<CallProfile::Kernel> KernelsOf(const std::string& program, int64_t rows = 8) {
    const auto client = Start({.program = program,
                               .inputs = {{"x", RandomReals({DType::kF16, {rows, 8}}, 1)}},
                               .profile = true});
    const absl::Status status = client->AwaitOutputs().status();
    EXPECT_EQ(status, absl::OkStatus()) << program;
    if (!status.ok()) return {};
    return client->call->stats().profile->kernels();
  }

  std::vector<int> LinesOf(const std::string& program, int64_t rows = 8) {
    std::vector<int> lines;
    for (const CallProfile::Kernel& kernel : KernelsOf(program, rows)) lines.push_back(kernel.line);
    return lines;
  }

  int64_t BytesOf(const std::string& program) { return KernelsOf(program, 100).at(0).bytes; }
};

TEST_F(CallProfileTest, AKernelHasTheLineOfItsCostliestOperation) {
  EXPECT_THAT(LinesOf("a = x + 1\nb = sin(a)\nb * 2"), ElementsAre(2));
  EXPECT_THAT(LinesOf("a = x\nb = a @ a\nsin(b)"), ElementsAre(2));
  EXPECT_THAT(LinesOf("a = sin(x)\nb = argsort(a)\nb"), ElementsAre(2));
  EXPECT_EQ(LinesOf("a = x @ x\nv, i = topk(a, 2)").at(0), 1);
  // The sine runs only once for each row.
  EXPECT_THAT(LinesOf("a = x * x\nb = sum(a, axis=1)\nsin(b)"), ElementsAre(2));
  // The function becomes a lookup only when the product asks for its rounded value.
  EXPECT_THAT(LinesOf("a = sin(x)\n\na @ a"), ElementsAre(1, 3));
}

TEST_F(CallProfileTest, ACopyHasTheLineThatAskedForIt) {
  EXPECT_THAT(LinesOf("a = x\nb = a.T\nb"), ElementsAre(2));
  EXPECT_THAT(LinesOf("a = x\nb = concat([a, a])\nb"), Each(2));
}

TEST_F(CallProfileTest, OwnFunctionsHaveLinesAndThePreludeHasItsCallers) {
  EXPECT_THAT(LinesOf("def f(a):\n  b = a + 1\n  return sin(b)\nf(x) * 2"), ElementsAre(3));
  EXPECT_THAT(LinesOf("a = x + 1\nb = var(a, axis=1)\nb * 2"), Each(2));
}

TEST_F(CallProfileTest, LinesAreCountedAsInErrors) {
  EXPECT_THAT(LinesOf("\xEF\xBB\xBF\n# \xC3\xA9\r\n\r-x"), ElementsAre(4));
}

TEST_F(CallProfileTest, LinesSurviveRewritesAndResizing) {
  // Equal products merge, and the slice moves below the product.
  EXPECT_THAT(LinesOf("a = x @ x\nb = x @ x\n(a + b)[:2]"), ElementsAre(1));
  for (const int64_t rows : {8, 24, 5}) {
    // The last two products are twins, and share a kernel.
    EXPECT_THAT(LinesOf("w = x[:1].T @ x[:1]\na = x @ w\nb = a @ w\nc = b @ w\nc @ w", rows),
                ElementsAre(1, 2, 3, 4, 5));
  }
  // A sum across a large product is split into blocks.
  const std::vector<int> lines = LinesOf("\na = x @ x[:2000].T\nsum(a, axis=0)", 4000);
  EXPECT_THAT(lines, Each(testing::AnyOf(2, 3)));
  EXPECT_EQ(lines.at(0), 2);
}

TEST_F(CallProfileTest, BytesAreThoseThatAKernelTouches) {
  constexpr int64_t kRowBytes = 16;
  EXPECT_EQ(BytesOf("x * x"), 200 * kRowBytes);
  EXPECT_EQ(BytesOf("x[::10] + x[0]"), 21 * kRowBytes);
  EXPECT_EQ(BytesOf("x[1:] - x[:-1]"), 199 * kRowBytes);
  EXPECT_EQ(BytesOf("sum(x, axis=1)"), 100 * kRowBytes + 200);
  EXPECT_EQ(BytesOf("x[::10] @ x[:8]"), 28 * kRowBytes);
  EXPECT_EQ(BytesOf("x[i32([7, 1])]"), 4 * kRowBytes + 8);
  EXPECT_EQ(BytesOf("v, i = topk(x, 2)"), 100 * (kRowBytes + 2 * (2 + 8)));
}

TEST_F(CallProfileTest, DescriptionsAreBoundedAndCharged) {
  constexpr int kKernels = 4000;
  const std::string name(250, 'n');
  Request request{.program = absl::StrCat("y = x\nfor i in range(", kKernels, "):\n  y = y @ ",
                                          name, "1 + ", name, "2\ny"),
                  .profile = true};
  for (const std::string& input : {std::string("x"), name + "1", name + "2"}) {
    request.inputs[input] = RandomReals({DType::kF32, {2, 2}}, 1);
  }
  const auto client = Start(std::move(request));
  ASSERT_EQ(client->AwaitOutputs().status(), absl::OkStatus());
  const auto profile = client->call->stats().profile;
  ASSERT_EQ(profile->kernels().size(), kKernels);
  int64_t bytes = 0;
  for (const CallProfile::Kernel& kernel : profile->kernels()) {
    ASSERT_THAT(kernel.description, testing::EndsWith("..."));
    bytes += std::ssize(kernel.description);
  }
  EXPECT_LE(bytes, 2 * kMiB);
  EXPECT_GE(engine_->budget().used_bytes(), bytes);
}

TEST_F(CallProfileTest, AProfiledJobJoinsNoCohort) {
  const TensorHandle weight(RandomReals({DType::kF16, {2, 2}}, 1));
  const Device::Estimate estimate{.shared_weight = weight.storage().get()};
  const Job job = MakeJob("arange(3) * 2", {}).value();
  EXPECT_TRUE(Batcher::Suits(job, estimate));
  const auto profile = CallProfile::Make(*job.plan, engine_->budget()).value();
  EXPECT_FALSE(Batcher::Suits(profile->Measuring(job), estimate));
}

TEST_F(EngineTest, AProfileIsThatOfTheDeviceThatFinishedTheCall) {
  StartEngine(/*gpu_count=*/1);
  gpus_[0]->out_of_memory = true;
  const auto client = Start({.program = "1 / arange(3)", .profile = true});
  ASSERT_EQ(client->AwaitOutputs().status(), absl::OkStatus());
  EXPECT_EQ(fallbacks_, 1);
  EXPECT_EQ(client->call->stats().profile->kernels().at(0).measures.written.infinities, 1);
}

TEST_F(CallProfileTest, AnOrdinaryCallHasNone) {
  const auto client = Start({.program = "arange(3) * 2"});
  ASSERT_EQ(client->AwaitOutputs().status(), absl::OkStatus());
  EXPECT_EQ(client->call->stats().profile, nullptr);
}

}  // namespace
}  // namespace halfpipe
