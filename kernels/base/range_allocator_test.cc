#include "kernels/base/range_allocator.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace halfpipe {
namespace {

TEST(RangeAllocatorTest, GivesTheFirstGapThatFits) {
  constexpr int64_t kUnit = 16;
  constexpr int64_t kUnits = 64;
  std::mt19937 random(1);
  RangeAllocator allocator(kUnits * kUnit, kUnit);
  std::vector<char> taken(kUnits);
  std::vector<std::pair<int64_t, int64_t>> live;
  const auto mark = [&](int64_t offset, int64_t bytes, char value) {
    std::fill_n(&taken[offset / kUnit], DivideUp(bytes, kUnit), value);
  };
  for (int turn = 0; turn < 5000; ++turn) {
    if (!live.empty() && random() % 5 < 2) {
      std::swap(live[random() % live.size()], live.back());
      allocator.Free(live.back().first, live.back().second);
      mark(live.back().first, live.back().second, 0);
      live.pop_back();
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random() % (9 * kUnit));
    const auto gap = std::search_n(taken.begin(), taken.end(), DivideUp(bytes, kUnit), 0);
    const int64_t offset = allocator.Allocate(bytes).value_or(kUnits * kUnit);
    ASSERT_EQ(offset, (gap - taken.begin()) * kUnit);
    if (gap == taken.end()) continue;
    mark(offset, bytes, 1);
    live.emplace_back(offset, bytes);
  }
}

}  // namespace
}  // namespace halfpipe
