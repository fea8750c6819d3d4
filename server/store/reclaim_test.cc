// How the store gives memory back when the budget is short: by compacting, and by evicting.
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/memory/byte_size.h"
#include "server/store/tensor_store.h"

namespace halfpipe {
namespace {

class ReclaimTest : public testing::Test {
 protected:
  static constexpr absl::Duration kForever = absl::InfiniteDuration();

  static std::string Cached(char digit) { return "sha256." + std::string(64, digit); }

  absl::Status Put(const std::string& name, int64_t bytes, int32_t value = 0,
                   absl::Duration ttl = absl::Hours(1)) {
    const TensorType type{DType::kI32, {bytes / 4}};
    HP_ASSIGN_OR_RETURN(Reservation charge,
                        budget_.Reserve(bytes + ResidentTensor::OverheadBytes(name, type), ""));
    HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(type));
    std::ranges::fill(tensor.mutable_view<int32_t>(), value);
    std::vector<TensorStore::Write> writes;
    writes.push_back({name, ChargedTensor::Adopt(TensorHandle(tensor), charge.Split(bytes))});
    writes.back().overhead = std::move(charge);
    return store_.Commit(std::move(writes), ttl);
  }

  // The last letter of each name.
  std::string Held() {
    std::string letters;
    store_.snapshot().ForEachName("", [&](absl::string_view name) {
      letters += name.back();
      return true;
    });
    return letters;
  }

  // Fills the budget with small tensors, deletes three in four, and returns how many there were.
  int LeaveHoles() {
    int count = 0;
    while (Put(absl::StrCat(count), 1536, count).ok()) ++count;
    for (int i = 0; i < count; ++i) {
      EXPECT_TRUE(i % 4 == 0 || store_.Erase({absl::StrCat(i)}).ok());
    }
    return count;
  }

  void ExpectSurvivors(const Snapshot& snapshot, int count) {
    for (int i = 0; i < count; i += 4) {
      const auto tensor = snapshot.Lookup(absl::StrCat(i))->Read().handle.Host();
      ASSERT_EQ(std::ranges::count(tensor->view<int32_t>(), i), 384) << i;
    }
  }

  MemoryBudget budget_{64 * kMiB};
  TensorStore store_{budget_};
};

TEST_F(ReclaimTest, HolesAreChargedUntilTheyAreCompacted) {
  const int count = LeaveHoles();
  const uint64_t version = store_.snapshot().Lookup("4")->version();
  EXPECT_GT(budget_.used_bytes(), 32 * kMiB);
  EXPECT_TRUE(budget_.Reserve(44 * kMiB, "").ok());
  ExpectSurvivors(store_.snapshot(), count);
  EXPECT_EQ(store_.snapshot().Lookup("4")->version(), version);
}

TEST(IndexHolesTest, TheyAreChargedWhileSurvivorsPinThem) {
  MemoryBudget budget(kGiB);
  IndexHoles holes(budget);
  const auto mebibytes_at = [&](int64_t nodes) {
    holes.Update(nodes);
    return budget.used_bytes() / kMiB;
  };
  EXPECT_EQ(mebibytes_at(400'000), 0);
  EXPECT_EQ(mebibytes_at(100'000), 18);
  EXPECT_EQ(mebibytes_at(400'000), 0);
  EXPECT_EQ(mebibytes_at(2048), 4);
  EXPECT_EQ(mebibytes_at(0), 0);
}

TEST_F(ReclaimTest, CompactingDisturbsNoReader) {
  const int count = LeaveHoles();
  std::thread reader([&] {
    for (int round = 0; round < 3; ++round) ExpectSurvivors(store_.snapshot(), count);
  });
  while (store_.Compact()) continue;
  reader.join();
  while (store_.Compact()) continue;
  EXPECT_LT(budget_.used_bytes(), 20 * kMiB);
}

TEST_F(ReclaimTest, TheLeastRecentlyUsedCachedTensorGoesFirst) {
  for (const char digit : {'1', '2', '3'}) ASSERT_TRUE(Put(Cached(digit), 20 * kMiB).ok());
  store_.snapshot().Lookup(Cached('1'))->Read();
  ASSERT_TRUE(Put("a", 20 * kMiB).ok());
  EXPECT_EQ(Held(), "a13");
  ASSERT_TRUE(Put("b", 20 * kMiB).ok());
  EXPECT_EQ(Held(), "ab1");
  EXPECT_EQ(store_.evictions(), 2);
}

TEST_F(ReclaimTest, OnlyACachedTensorWithNoReaderIsEvicted) {
  ASSERT_TRUE(Put("a", 20 * kMiB).ok());
  ASSERT_TRUE(Put(Cached('1'), 20 * kMiB, 0, kForever).ok());
  ASSERT_TRUE(Put(Cached('2'), 20 * kMiB).ok());
  ChargedTensor reader = store_.snapshot().Lookup(Cached('2'))->Read();
  EXPECT_TRUE(absl::IsResourceExhausted(Put("b", 20 * kMiB)));
  reader = {};
  // A snapshot is no reader, or any compile would pin the whole cache.
  const Snapshot before = store_.snapshot();
  EXPECT_TRUE(Put("b", 20 * kMiB).ok());
  EXPECT_EQ(Held(), "ab1");
  EXPECT_FALSE(before.Lookup(Cached('2'))->Read().handle);
}

TEST_F(ReclaimTest, ACallThatCannotFitAnywayEvictsNothing) {
  ASSERT_TRUE(Put("a", 20 * kMiB).ok());
  ASSERT_TRUE(Put(Cached('1'), 20 * kMiB).ok());
  EXPECT_FALSE(budget_.Reserve(50 * kMiB, "").ok());
  EXPECT_EQ(Held(), "a1");
}

}  // namespace
}  // namespace halfpipe
