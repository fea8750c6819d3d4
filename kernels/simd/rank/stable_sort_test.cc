#include "kernels/simd/rank/stable_sort.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(StableSortTest);

// Compares bits, so that the sign of a zero counts. `draw` takes an element's index.
template <typename Value, typename Draw>
void ExpectSortsRows(int64_t rows, int64_t length, Draw draw) {
  constexpr int64_t kFirstPosition = 5;
  const int64_t count = rows * length;
  std::vector<Value> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<Value>(draw(i));
  std::vector<Value> sorted;
  std::vector<int64_t> positions;
  for (const Value* row = values.data(); row < values.data() + count; row += length) {
    std::vector<int64_t> order(length);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t i) {
      return std::tuple(std::isnan(row[i]), std::isnan(row[i]) ? 0 : row[i], i);
    });
    for (const int64_t i : order) {
      sorted.push_back(std::isnan(row[i]) ? std::numeric_limits<Value>::quiet_NaN() : row[i]);
      positions.push_back(kFirstPosition + i);
    }
  }

  SCOPED_TRACE(testing::Message() << rows << " rows of " << length);
  std::vector<std::byte> scratch(SortScratchBytes(length));
  for (const auto& [wants_values, wants_positions] :
       {std::pair{true, false}, {false, true}, {true, true}}) {
    std::vector<Value> got(count);
    std::vector<int64_t> got_positions(count);
    SortStably<Value>(
        values.data(), rows, length, kFirstPosition,
        {wants_values ? got.data() : nullptr, wants_positions ? got_positions.data() : nullptr},
        scratch.data());
    EXPECT_TRUE(!wants_values ||
                std::memcmp(got.data(), sorted.data(), count * sizeof(Value)) == 0);
    EXPECT_TRUE(!wants_positions || got_positions == positions);
  }
}

template <typename Value, typename Draw>
void ExpectSortsAnyShape(Draw draw) {
  for (const int64_t length : {1, 2, 3, 4, 5, 8, 13, 31}) ExpectSortsRows<Value>(37, length, draw);
  ExpectSortsRows<Value>(1100, 2, draw);
  ExpectSortsRows<Value>(33, 127, draw);
  ExpectSortsRows<Value>(17, 256, draw);
  for (const int64_t length : {40, 257, 2051}) ExpectSortsRows<Value>(1, length, draw);
}

TEST_P(StableSortTest, SortsFloats) {
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  constexpr std::array kExtremes = {-INFINITY, -0.0F, -NAN, 0.0F, kTiny, INFINITY, -kTiny, NAN};
  std::mt19937 random(1);
  ExpectSortsAnyShape<float>(
      [&](int64_t) { return std::bit_cast<float>(static_cast<uint32_t>(random())); });
  ExpectSortsAnyShape<float>([&](int64_t) { return kExtremes[random() % kExtremes.size()]; });
  ExpectSortsAnyShape<float>([&](int64_t) { return std::array{-0.0F, 0.0F, 1.0F}[random() % 3]; });
  // Few values, of which one is too rare for a sample in the second case.
  ExpectSortsAnyShape<float>(
      [&](int64_t) { return std::array{-0.0F, 0.0F, 0.1F, -1e9F}[random() % 4]; });
  ExpectSortsAnyShape<float>([&](int64_t i) { return i == 1001 ? 0.2F : random() % 2 * 0.3F; });
  ExpectSortsAnyShape<float>([&](int64_t) { return random() % 2 == 0 ? -0.0F : 0.0F; });
}

// The ranges lie on both sides of each limit on the width of a key.
TEST_P(StableSortTest, SortsIntegersOfEveryRange) {
  std::mt19937_64 random(2);
  for (const int bits : {1, 8, 20, 21, 32}) {
    ExpectSortsAnyShape<int32_t>(
        [&](int64_t) { return std::bit_cast<int64_t>(random()) >> (64 - bits); });
  }
  for (const int bits : {33, 49, 50, 61, 62, 64}) {
    ExpectSortsAnyShape<int64_t>(
        [&](int64_t) { return std::bit_cast<int64_t>(random()) >> (64 - bits); });
  }
  ExpectSortsAnyShape<int64_t>(
      [&](int64_t) { return std::array{INT64_MIN, INT64_MAX, 0L}[random() % 3] ^ random() % 8; });
}

TEST_P(StableSortTest, SortsRunsAndTheLongestRow) {
  std::mt19937 random(3);
  ExpectSortsAnyShape<int32_t>([](int64_t i) { return i; });
  ExpectSortsAnyShape<float>([](int64_t i) { return -i; });
  ExpectSortsRows<int32_t>(1, 9000, [](int64_t i) { return i % 1500 * 7; });
  ExpectSortsRows<int32_t>(1, kLongestSortedRow, [&](int64_t) { return random() % 65536; });
}

}  // namespace
}  // namespace halfpipe::simd
