// Top-k by selection, and the merge sort that stands in for it.
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

std::string TopK(absl::string_view scores, int64_t k) {
  return absl::StrCat("values, positions = topk(", scores, ", ", k, ")");
}

Tensor Row(int64_t length, const std::function<double(int64_t)>& score) {
  std::vector<double> scores(length);
  for (int64_t i = 0; i < length; ++i) scores[i] = score(i);
  return Tensor::FromValues({kF32, {length}}, scores).value();
}

// A row of 5,000 takes three chunks, of which the first two have several segments.
constexpr Tuning kSegmentedTuning = {.chunk_elements = 2400, .segment_length = 320};

TEST_P(KernelSuite, SelectionTakesScoresInAnyOrder) {
  constexpr int64_t kLength = 5000;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto segmented = GetParam().open(kSegmentedTuning);
  const std::vector<Tensor> rows = {
      RandomReals({kF32, {kLength}}, 1), Row(kLength, [](int64_t i) { return i; }),
      Row(kLength, [](int64_t i) { return -i; }), Row(kLength, [](int64_t) { return -kInfinity; }),
      Row(kLength, [](int64_t i) { return i % 3 == 0 ? -0.0 : 0.0; }),
      Row(kLength, [](int64_t i) { return i % 1700 == 9 ? (i % 3 - 0.5) * std::nan("") : i % 7; }),
      // A few threads have all the high scores, so more pass the threshold than a block can keep.
      Row(kLength, [](int64_t i) { return i % 128 < 56 ? i : -i; })};
  for (const Tensor& row : rows) {
    for (const int k : {1, 8, 100}) {
      EXPECT_EQ(DifferenceOn(*usual_, TopK("a", k), {{"a", row}}, Zeros::kSigned), "");
      EXPECT_EQ(DifferenceOn(*segmented, TopK("a", k), {{"a", row}}, Zeros::kSigned), "");
    }
  }
}

TEST_P(KernelSuite, SelectionTakesRowsOfEveryLengthAndAlignment) {
  for (const auto& [length, k] :
       {std::pair{2, 2}, {8, 1}, {13, 13}, {61, 9}, {256, 16}, {255, 17}, {259, 1}, {601, 5}}) {
    const NamedTensors inputs = {{"a", RandomIntegers({kF16, {3, 4, length}}, 1, 40)}};
    EXPECT_EQ(DifferenceOn(*usual_, TopK("a[::-1, 1:]", k), inputs), "");
    EXPECT_EQ(DifferenceOn(*tiny_, TopK("a[::-1, 1:]", k), inputs), "");
  }
  EXPECT_EQ(DifferenceOn(*usual_, "argmin(a, 0)", {{"a", RandomIntegers({kF16, {300, 9}}, 1)}}),
            "");
}

TEST_P(KernelSuite, SelectionComparesAll64BitsOfIntegers) {
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  const auto segmented = GetParam().open(kSegmentedTuning);
  for (const int64_t length : {40, 2500}) {
    std::vector<int64_t> scores(length, kLeast);
    for (int64_t i = 5; i < 35; ++i) scores[i * length / 35] = (i % 3 - 1) * (1LL << 62) + i % 4;
    const NamedTensors inputs = {
        {"a", Tensor::FromBytes({kI64, {length}}, std::as_bytes(std::span(scores))).value()}};
    EXPECT_EQ(DifferenceOn(*segmented, TopK("a", 38), inputs), "");
  }
}

TEST_P(KernelSuite, TheMergeSortServesALargeKOrASwitchedOffPath) {
  const NamedTensors inputs = {{"a", RandomIntegers({kF32, {1100}}, 1, 200)}};
  for (const int k : {1024, 1025}) EXPECT_EQ(DifferenceOn(*usual_, TopK("a", k), inputs), "");
  // Five tiles, whose runs are cut short in the first merge, or only in the second.
  const NamedTensors longer = {{"a", RandomIntegers({kF32, {8300}}, 2, 200)}};
  for (const int k : {1025, 2500}) EXPECT_EQ(DifferenceOn(*usual_, TopK("a", k), longer), "");
  const auto sorting =
      GetParam().open({.chunk_elements = 2400, .switched_off = {FastPath::kSelection}});
  for (const int k : {1, 32, 33}) {
    EXPECT_EQ(DifferenceOn(*sorting, TopK("a / a[::-1]", k), inputs, Zeros::kSigned), "");
    EXPECT_EQ(DifferenceOn(*sorting, TopK("i64(a)", k), inputs), "");
  }
}

}  // namespace
}  // namespace halfpipe::cuda
