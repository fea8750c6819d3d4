#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/testing.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(ReduceTest);

// Two vectors of 16 rows and a few more.
constexpr int64_t kRows = 35;

std::vector<int64_t> Lengths() {
  std::vector<int64_t> lengths = {31, 32, 33, 63, 64, 65, 100, 257};
  for (int length = 1; length <= 18; ++length) lengths.push_back(length);
  return lengths;
}

template <typename T>
std::vector<T> Reduce(Op op, const std::vector<T>& lanes, int64_t length) {
  const int64_t rows = std::ssize(lanes) / length;
  std::vector<T> out(rows + 1, T{77});
  FindReduceKernel(op)(out.data(), lanes.data(), rows, length);
  EXPECT_EQ(out.back(), T{77}) << "wrote past the last row";
  out.pop_back();
  return out;
}

void ExpectFold(Op op, const std::vector<float>& lanes, int64_t length) {
  const std::vector<float> got = Reduce(op, lanes, length);
  for (int64_t row = 0; row < std::ssize(got); ++row) {
    Scalar want = {.real = op == Op::kAdd ? 0 : lanes[row * length]};
    for (int64_t i = 0; i < length; ++i)
      want = Evaluate(op, want, {.real = lanes[row * length + i]});
    ASSERT_PRED2(SameFloat, got[row], want.real)
        << InfoOf(op).id << " of row " << row << " with length " << length;
  }
}

TEST_P(ReduceTest, SmallIntegersGiveExactResults) {
  std::mt19937 random(1);
  for (const int64_t length : Lengths()) {
    // Rows that are all negative, mixed, and all positive.
    for (const int lowest : {-1000, -500, 1}) {
      std::vector<float> lanes(kRows * length);
      for (float& x : lanes) x = static_cast<float>(lowest + static_cast<int>(random() % 1000));
      for (const Op op : {Op::kAdd, Op::kMaximum, Op::kMinimum}) ExpectFold(op, lanes, length);
    }
  }
}

TEST_P(ReduceTest, OneOddLaneCountsWhereverItStands) {
  const std::vector<std::pair<float, float>> cases = {{1, kNan},   {-1, kNan},    {1, -kNan},
                                                      {-1, -kNan}, {-0.0F, 0},    {0, -0.0F},
                                                      {-kInf, 3},  {-0.0F, -0.0F}};
  for (const int64_t length : {1, 2, 3, 4, 5, 8, 13, 19, 70}) {
    for (const auto& [usual, odd] : cases) {
      const int64_t rows = std::max(kRows, length);
      std::vector<float> lanes(rows * length, usual);
      for (int64_t row = 0; row < rows; ++row) lanes[row * length + row % length] = odd;
      for (const Op op : {Op::kAdd, Op::kMaximum, Op::kMinimum}) ExpectFold(op, lanes, length);
    }
  }
}

TEST_P(ReduceTest, ASumDependsOnItsRowAlone) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (const int64_t length : Lengths()) {
    std::vector<float> lanes(kRows * length);
    for (float& x : lanes) x = normal(random);
    const std::vector<float> together = Reduce(Op::kAdd, lanes, length);
    for (int64_t row = 0; row < kRows; ++row) {
      const auto start = lanes.begin() + row * length;
      ASSERT_EQ(Reduce(Op::kAdd, std::vector(start, start + length), length)[0], together[row]);
    }
  }
}

TEST_P(ReduceTest, NarrowOperandsAndColumnsGiveTheBitsOfRowsOfLanes) {
  std::mt19937 random(4);
  std::normal_distribution<float> normal;
  for (const int64_t length : Lengths()) {
    const int64_t rows = 1 + random() % kRows;
    std::vector<Half> halves(rows * length);
    for (Half& x : halves) x = Half(random() % 500 == 0 ? kNan : normal(random) * 100);
    std::vector<float> lanes(halves.size());
    std::ranges::transform(halves, lanes.begin(), [](Half x) { return static_cast<float>(x); });
    std::vector<std::vector<Half>> turned(length);
    std::vector<const std::byte*> addresses;
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t row = 0; row < rows; ++row) turned[i].push_back(halves[row * length + i]);
      addresses.push_back(reinterpret_cast<const std::byte*>(turned[i].data()));
    }
    for (const Op op : {Op::kAdd, Op::kMaximum, Op::kMinimum}) {
      const std::vector<float> want = Reduce(op, lanes, length);
      std::vector<float> got(rows);
      FindReduceKernel(op, Form::kF16)(got.data(), halves.data(), rows, length);
      ASSERT_TRUE(std::ranges::equal(got, want, SameFloat)) << InfoOf(op).id << " of " << length;
      if (length >= 2 * ReductionChains()) continue;
      std::ranges::fill(got, 77);
      FindColumnKernel(op, Form::kF16)(got.data(), addresses, rows);
      ASSERT_TRUE(std::ranges::equal(got, want, SameFloat)) << InfoOf(op).id << " down " << length;
    }
  }
}

TEST_P(ReduceTest, LongSumsDoNotDrift) {
  constexpr int64_t kLength = 8191;
  EXPECT_EQ(Reduce(Op::kAdd, std::vector(kLength, 1.0F), kLength)[0], kLength);
  EXPECT_NEAR(Reduce(Op::kAdd, std::vector(kLength, 0.1F), kLength)[0], 0.1 * kLength, 0.02);
}

TEST_P(ReduceTest, IntegersWrapAndCompareExactly) {
  std::mt19937_64 random(3);
  for (const int64_t length : Lengths()) {
    std::vector<int64_t> lanes(3 * length);
    for (int64_t& x : lanes) x = static_cast<int64_t>(random());
    for (const Op op : {Op::kIntAdd, Op::kIntMaximum, Op::kIntMinimum}) {
      const std::vector<int64_t> got = Reduce(op, lanes, length);
      for (int64_t row = 0; row < std::ssize(got); ++row) {
        Scalar want = {.integer = lanes[row * length]};
        for (int64_t i = 1; i < length; ++i) {
          want = Evaluate(op, want, {.integer = lanes[row * length + i]});
        }
        ASSERT_EQ(got[row], want.integer) << InfoOf(op).id << " with length " << length;
      }
    }
  }
}

}  // namespace
}  // namespace halfpipe::simd
