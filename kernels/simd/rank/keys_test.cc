#include "kernels/simd/rank/keys.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "kernels/simd/rank/select.h"
#include "kernels/simd/rank/sort.h"
#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(KeysTest);

template <typename Key, typename Draw>
void ExpectSorts(int64_t count, Draw draw) {
  std::vector<Key> want(count);
  for (int64_t i = 0; i < count; ++i) want[i] = draw(count - 1 - i);
  std::vector<Key> got = want;
  got.resize(RoomToSort<Key>(count) + 1, 77);
  SortKeys(got.data(), count);
  std::ranges::sort(want);
  EXPECT_TRUE(std::equal(want.begin(), want.end(), got.begin())) << count << " keys";
  EXPECT_TRUE(got.back() == 77) << "wrote past the room for " << count << " keys";
}

TEST_P(KeysTest, AreSortedAtAnyCount) {
  std::mt19937_64 random(1);
  for (int64_t count = 0; count < 4500; count += 1 + count / 6) {
    ExpectSorts<SmallKey>(count, [&](int64_t) { return static_cast<SmallKey>(random()); });
    ExpectSorts<NarrowKey>(count, [&](int64_t column) {
      return FloatKeys::KeyOf(std::bit_cast<float>(static_cast<uint32_t>(random())), column);
    });
    // The widths of these scores pass the most that a narrow key can hold.
    ExpectSorts<WideKey>(count, [&](int64_t column) {
      return IntegerKeys::KeyOf(static_cast<int64_t>(random()) >> (count % 16), column);
    });
  }
}

// The scores end at the format's last column, which no tensor in a test could reach.
template <class Format>
void ExpectRanked(const std::vector<typename Format::Score>& scores,
                  const std::vector<int64_t>& order) {
  const SelectKernels<Format> kernels = FindSelectKernels<Format>();
  const int64_t count = std::ssize(scores);
  const int64_t first = Format::kMostColumns - count;
  std::vector<typename Format::Key> keys(RoomToSort(count));
  ASSERT_EQ(kernels.filter(scores.data(), count, first, Format::Last(), count, keys.data()), count);
  SortKeys(keys.data(), count);
  EXPECT_TRUE(keys[count - 1] < Format::Last());
  std::vector<typename Format::Score> ranked(count);
  std::vector<int64_t> columns(count);
  kernels.decode(keys.data(), count, ranked.data(), columns.data());
  for (int64_t rank = 0; rank < count; ++rank) {
    const auto score = scores[order[rank]];
    EXPECT_EQ(columns[rank], first + order[rank]);
    EXPECT_TRUE(std::isnan(score)
                    ? std::isnan(ranked[rank])
                    : score == ranked[rank] && std::signbit(score) == std::signbit(ranked[rank]))
        << score << " became " << ranked[rank];
  }
}

TEST_P(KeysTest, KeepExtremeScoresAndColumns) {
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  const std::vector<float> floats = {-INFINITY, -0.0F,  -NAN, 0,    kTiny,
                                     INFINITY,  -kTiny, NAN,  -0.0F};
  ExpectRanked<FloatKeys>(floats, {2, 7, 5, 4, 1, 3, 8, 6, 0});
  ExpectRanked<WideFloatKeys>(floats, {2, 7, 5, 4, 1, 3, 8, 6, 0});
  ExpectRanked<IntegerKeys>({INT64_MIN, 0, INT64_MAX, -1, INT64_MIN}, {2, 1, 3, 0, 4});
}

}  // namespace
}  // namespace halfpipe::simd
