// What calls remember of the resident tensors must always agree with their own snapshot.
#include "server/engine/resident_bindings.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/memory/byte_size.h"
#include "server/store/tensor_store.h"

namespace halfpipe {
namespace {

class ResidentBindingsTest : public testing::Test {
 protected:
  void Put(const std::string& name, int64_t bytes = 4,
           absl::Duration ttl = absl::InfiniteDuration()) {
    const TensorType type{DType::kI32, {bytes / 4}};
    std::vector<TensorStore::Write> writes;
    writes.push_back({name,
                      ChargedTensor::Adopt(TensorHandle(*Tensor::Allocate(type)),
                                           budget_.Reserve(bytes, "").value()),
                      budget_.Reserve(ResidentTensor::OverheadBytes(name, type), "").value()});
    ASSERT_TRUE(store_.Commit(std::move(writes), ttl).ok());
  }

  void Bind(const std::string& name, bool resident = true) {
    plan_.bindings.push_back({.name = name, .resident = resident});
  }

  void ExpectEntriesOf(const Snapshot& snapshot) const {
    const auto found = FindResidentBindings(plan_, snapshot);
    ASSERT_EQ(found.size(), plan_.bindings.size());
    for (size_t index = 0; index < found.size(); ++index) {
      const Binding& binding = plan_.bindings[index];
      ASSERT_EQ(found[index], binding.resident ? snapshot.Lookup(binding.name) : nullptr)
          << binding.name;
    }
  }

  absl::Duration now_;
  MemoryBudget budget_{16 * kMiB};
  TensorStore store_{budget_, {}, [this] { return now_; }};
  Plan plan_;
};

TEST_F(ResidentBindingsTest, OldAndNewSnapshotsEachGetTheirOwnEntries) {
  constexpr int kNames = 12;
  for (int i = 0; i < kNames; ++i) Bind(absl::StrCat("w", i), /*resident=*/i != 3);
  std::mt19937 random(1);
  std::deque<Snapshot> snapshots;
  for (int round = 0; round < 3000; ++round) {
    const std::string name = absl::StrCat("w", random() % (2 * kNames));
    if (const auto action = random() % 8; action == 0) {
      ASSERT_TRUE(store_.Erase({name}).ok());
    } else if (action == 1) {
      now_ += absl::Seconds(1);
    } else {
      Put(name, 4, action == 2 ? absl::Seconds(2) : absl::InfiniteDuration());
    }
    snapshots.push_back(store_.snapshot());
    if (snapshots.size() > 5) snapshots.pop_front();
    ASSERT_NO_FATAL_FAILURE(ExpectEntriesOf(snapshots[random() % snapshots.size()]));
  }
}

TEST_F(ResidentBindingsTest, AChangeIsSeenHoweverManyFollowIt) {
  Bind("w");
  for (uint64_t later = ChangeLog::kLength - 2; later < ChangeLog::kLength + 2; ++later) {
    const Snapshot before = store_.snapshot();  // so that no new entry takes the old one's address
    Put("w");
    for (uint64_t i = 0; i < later; ++i) Put("other");
    ExpectEntriesOf(store_.snapshot());
  }
}

TEST_F(ResidentBindingsTest, EntriesAreFollowedThroughCompaction) {
  constexpr int kNames = 4000;
  for (int i = 0; i < kNames; ++i) Put(absl::StrCat(i), 1536);
  for (int i = 0; i < kNames; ++i) {
    if (i % 8 == 0) Bind(absl::StrCat(i));
    ASSERT_TRUE(i % 8 == 0 || store_.Erase({absl::StrCat(i)}).ok());
  }
  ExpectEntriesOf(store_.snapshot());
  ASSERT_TRUE(store_.Compact());
  ExpectEntriesOf(store_.snapshot());
}

TEST_F(ResidentBindingsTest, WhatIsRememberedKeepsNothingFromDeletionOrEviction) {
  const std::string cached = "sha256." + std::string(64, 'a');
  Bind("w");
  Bind(cached);
  Put("w", 4 * kMiB);
  Put(cached, 8 * kMiB, absl::Hours(1));
  ExpectEntriesOf(store_.snapshot());
  EXPECT_TRUE(budget_.Reserve(8 * kMiB, "").ok());
  EXPECT_EQ(store_.evictions(), 1);
  ASSERT_TRUE(store_.Erase({"w"}).ok());
  EXPECT_EQ(budget_.used_bytes(), 0);
  ExpectEntriesOf(store_.snapshot());
}

TEST_F(ResidentBindingsTest, CallsRaceWithWriters) {
  constexpr int kNames = 6;
  for (int i = 0; i < kNames; ++i) Bind(absl::StrCat("w", i));
  std::vector<std::jthread> threads(4);
  for (int seed = 0; std::jthread & thread : threads) {
    thread = std::jthread([this, seed = ++seed] {
      std::mt19937 random(seed);
      for (int round = 0; round < 500; ++round) {
        const Snapshot snapshot = store_.snapshot();
        if (random() % 2 == 0) Put(absl::StrCat("w", random() % kNames));
        ExpectEntriesOf(snapshot);
      }
    });
  }
}

}  // namespace
}  // namespace halfpipe
