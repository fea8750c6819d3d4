// That no way of cutting attention changes a bit. DeviceSuite compares it with its definition.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/attention/attention_tiles.h"
#include "kernels/cpu/attention/query_set.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

Tensor Evaluate(const std::string& expression, const NamedTensors& inputs, int threads = 2) {
  return RunProgram(*MakeCpuDevice(threads), "y = " + expression, inputs).value().at("y");
}

std::string Algorithms(const std::string& expression, const NamedTensors& inputs) {
  std::string all;
  for (const std::string& algorithm :
       MakeCpuDevice(2)->Algorithms(*MakeJob("y = " + expression, inputs)->plan)) {
    all += algorithm;
  }
  return all;
}

// Whether `part` is `whole[:, first:first + n]`, bit for bit.
bool IsPartOf(const Tensor& part, const Tensor& whole, int64_t first) {
  const int64_t heads = whole.shape()[0];
  const int64_t row_bytes = whole.shape()[2] * SizeOf(whole.dtype());
  const int64_t bytes = part.bytes() / heads;
  for (int64_t head = 0; head < heads; ++head) {
    const std::byte* expected = whole.data() + (head * whole.shape()[1] + first) * row_bytes;
    if (std::memcmp(part.data() + head * bytes, expected, bytes) != 0) return false;
  }
  return true;
}

double LargestError(const std::string& expression, const NamedTensors& inputs) {
  const Tensor got = Evaluate(expression, inputs);
  const Tensor want = InterpretProgram("y = " + expression, inputs).value().at("y");
  double largest = 0;
  for (int64_t i = 0; i < want.elements(); ++i) {
    const double error = std::abs(got.ValueAt(i) - want.ValueAt(i));
    if (std::isnan(error)) return error;
    largest = std::max(largest, error);
  }
  return largest;
}

// Tokens `begin` to `end` of a prompt, with the earlier ones as a cache.
std::string Piece(int64_t begin, int64_t end) {
  return absl::Substitute(
      "f32(attention(q[:, $0:$1], concat([k[:, :$0], k2[:, $0:$1]], axis=1), "
      "concat([v[:, :$0], v2[:, $0:$1]], axis=1), causal=True))",
      begin, end);
}

NamedTensors Prompt(DType dtype, int64_t tokens, int64_t depth, int64_t width) {
  NamedTensors inputs = {{"q", RandomReals({dtype, {4, tokens, depth}}, 1)},
                         {"k", RandomReals({dtype, {2, tokens, depth}}, 2)},
                         {"v", RandomReals({dtype, {2, tokens, width}}, 3)}};
  inputs["k2"] = inputs["k"];
  inputs["v2"] = inputs["v"];
  return inputs;
}

HP_TEST_ON_EVERY_TARGET(Attention);

TEST_P(Attention, APromptGivesTheSameBitsHoweverItIsCut) {
  constexpr int64_t kTokens = 2 * kBlockKeys + 20;
  std::minstd_rand random(1);
  for (const NamedTensors& inputs :
       {Prompt(kF16, kTokens, 16, 64), Prompt(kBf16, kTokens, 7, 19)}) {
    const Tensor whole = Evaluate(Piece(0, kTokens), inputs, 1);
    EXPECT_TRUE(IsPartOf(Evaluate(Piece(0, kTokens), inputs, 7), whole, 0));
    for (int64_t begin = 0, end = 0; begin < kTokens; begin = end) {
      end = std::min<int64_t>(begin + 1 + random() % (random() % 2 == 0 ? 200 : 4), kTokens);
      EXPECT_TRUE(IsPartOf(Evaluate(Piece(begin, end), inputs, 3), whole, begin))
          << begin << " to " << end;
    }
    for (const int64_t token : {0, 1, 15, 16, 64, 255, 256, 257, 511, 512, 531}) {
      EXPECT_TRUE(IsPartOf(Evaluate(Piece(token, token + 1), inputs), whole, token)) << token;
    }
    EXPECT_LT(LargestError(Piece(kTokens - 7, kTokens), inputs), 1e-6);
    EXPECT_THAT(Algorithms(Piece(0, kTokens), inputs), Not(HasSubstr("split")));
    EXPECT_THAT(Algorithms(Piece(300, 301), inputs), HasSubstr("split along the keys"));
  }
}

TEST_P(Attention, AMaskGivesTheBitsOfCausalityOrOfFewerKeys) {
  const NamedTensors inputs = Prompt(kF16, 300, 5, 9);
  const Tensor causal = Evaluate("f32(attention(q, k, v, causal=True))", inputs);
  const Tensor fewer = Evaluate("f32(attention(q, k[:, :70], v[:, :70]))", inputs);
  for (const char* mask : {"$0", "where($0, f32(0), -inf)"}) {
    const auto masked = [&](const char* visible) {
      return Evaluate("f32(attention(q, k, v, mask=" + absl::Substitute(mask, visible) + "))",
                      inputs);
    };
    EXPECT_TRUE(IsPartOf(masked("arange(300)[:, None] >= arange(300)"), causal, 0)) << mask;
    EXPECT_TRUE(IsPartOf(masked("arange(300) < 70"), fewer, 0)) << mask;
  }
}

TEST_P(Attention, FeaturesMayExceedAPanel) {
  const NamedTensors inputs = Prompt(kF16, 9, 1100, 1030);
  EXPECT_LT(LargestError(Piece(0, 9), inputs), 1e-5);
  EXPECT_TRUE(IsPartOf(Evaluate(Piece(8, 9), inputs), Evaluate(Piece(0, 9), inputs), 8));
}

TEST(AttentionOnTheCpu, ALaterTokenNeverReachesAnEarlierOne) {
  NamedTensors inputs = Prompt(kF32, 40, 3, 3);
  const Tensor clean = Evaluate(Piece(0, 21), inputs);
  for (const char* name : {"k", "v"}) inputs[name].mutable_view<float>()[21 * 3] = NAN;
  const Tensor spoiled = Evaluate(Piece(0, 40), inputs);
  EXPECT_TRUE(IsPartOf(clean, spoiled, 0));
  EXPECT_TRUE(std::isnan(spoiled.ValueAt(21 * 3)));
}

TEST(AttentionOnTheCpu, RoundsChangeNoBit) {
  const NamedTensors inputs = {{"q", RandomReals({kF16, {1, 520, 1}}, 1)},
                               {"k", RandomReals({kF16, {1, 140'000, 1}}, 2)},
                               {"v", RandomReals({kF16, {1, 140'000, 2}}, 3)}};
  const auto from = [](int64_t first) {
    return absl::StrCat("f32(attention(q[:, ", first, ":], k, v, causal=True))");
  };
  EXPECT_THAT(Algorithms(from(0), inputs), ContainsRegex("softmax, in [0-9]+ rounds"));
  EXPECT_THAT(Algorithms(from(450), inputs), ContainsRegex("keys, in [0-9]+ rounds"));
  EXPECT_THAT(Algorithms(from(519), inputs), Not(HasSubstr("rounds")));
  const Tensor whole = Evaluate(from(0), inputs);
  for (const int64_t first : {450, 519}) {
    EXPECT_TRUE(IsPartOf(Evaluate(from(first), inputs), whole, first)) << first;
  }
  EXPECT_LT(LargestError(from(519), inputs), 1e-6);
}

TEST(AttentionOnTheCpu, HoldsNoMatrixOfScores) {
  for (const int64_t queries : {1, 16, 32768}) {
    const Tensor keys({kF16, {8, 32768, 128}}, nullptr);
    const Tensor q({kF16, {32, queries, 128}}, nullptr);
    const Job job =
        MakeJob("y = attention(q, k, v, causal=True)", {{"q", q}, {"k", keys}, {"v", keys}})
            .value();
    const int64_t result_bytes = q.bytes();
    EXPECT_LT(MakeCpuDevice(16)->EstimateJob(job).host_bytes, result_bytes + (16 << 20)) << queries;
  }
}

TEST(AttentionTiles, OneQueryAgainstALongCacheHasWorkForEveryCore) {
  const AttentionTiles tiles({.depth = 64, .width = 64, .keys = 32768, .mean_visible_keys = 32768});
  EXPECT_GE(tiles.ForSummarizing({.begin = 0, .end = 1, .workers = 32}, 0).size(), 32);
}

TEST(AttentionTiles, OneTokenAgainstAShortCacheIsOneTile) {
  const AttentionTiles tiles({.rows = 9,
                              .sharing_rows = 3,
                              .depth = 64,
                              .width = 64,
                              .keys = 20,
                              .mean_visible_keys = 20});
  EXPECT_FALSE(tiles.splits_keys());
  EXPECT_EQ(tiles.ForSummarizing({.begin = 0, .end = 9, .workers = 32}, 0).size(), 1);
}

}  // namespace
}  // namespace halfpipe::cpu
