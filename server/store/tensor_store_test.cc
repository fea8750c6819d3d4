#include "server/store/tensor_store.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/base/utf8.h"
#include "server/memory/byte_size.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> Names(const Snapshot& snapshot, absl::string_view prefix = "",
                               absl::string_view after = "") {
  std::vector<std::string> names;
  snapshot.List(prefix, after, [&](const ResidentTensor& resident) {
    names.emplace_back(resident.name());
    return true;
  });
  return names;
}

int NumberIn(const ResidentTensor& resident) {
  return static_cast<int>(resident.Read().handle.Host()->ValueAt(0));
}

const TensorType kType{DType::kI32, {}};

// A small tensor's elements are part of its entry.
int64_t CostOf(absl::string_view name) { return ResidentTensor::OverheadBytes(name, kType); }

class TensorStoreTest : public testing::Test {
 protected:
  TensorStore::Write Write(std::string name, double number,
                           const std::shared_ptr<const ResidentTensor>& expected = nullptr) {
    Reservation overhead = *budget_.Reserve(ResidentTensor::OverheadBytes(name, kType), "");
    return {std::move(name),
            ChargedTensor::Adopt(TensorHandle(*Tensor::FromValues(kType, {&number, 1})),
                                 *budget_.Reserve(4, "")),
            std::move(overhead), expected ? std::optional(expected->version()) : std::nullopt};
  }

  template <typename... Writes>
  absl::Status Commit(absl::Duration ttl, Writes... each) {
    std::vector<TensorStore::Write> writes;
    (writes.push_back(std::move(each)), ...);
    return store_.Commit(std::move(writes), ttl);
  }

  void Put(std::string name, double number, absl::Duration ttl = kForever) {
    ASSERT_TRUE(Commit(ttl, Write(std::move(name), number)).ok());
  }

  static constexpr absl::Duration kForever = absl::InfiniteDuration();
  absl::Duration now_;
  MemoryBudget budget_{16 * kMiB};
  TensorStore store_{budget_, {"model"}, [this] { return now_; }};
};

TEST_F(TensorStoreTest, ASnapshotPinsItsTensorsAndTheirMemory) {
  Put("a", 1);
  {
    const Snapshot before = store_.snapshot();
    Put("a", 2);
    Put("b", 3);
    EXPECT_THAT(Names(before), ElementsAre("a"));
    EXPECT_EQ(NumberIn(*before.Lookup("a")), 1);
    EXPECT_EQ(budget_.used_bytes(), 3 * CostOf("a"));
  }
  EXPECT_EQ(budget_.used_bytes(), 2 * CostOf("a"));
  EXPECT_EQ(*store_.Erase({"a", "b", "a", "absent"}), 2);
  EXPECT_EQ(budget_.used_bytes(), 0);
}

TEST_F(TensorStoreTest, AStaleUpdateStoresNothing) {
  Put("w", 1);
  const auto read = store_.snapshot().Lookup("w");
  Put("w", 2);
  const absl::Status status = Commit(kForever, Write("other", 5), Write("w", 3, read));
  EXPECT_TRUE(absl::IsAborted(status));
  EXPECT_THAT(std::string(status.message()), HasSubstr("'w'"));
  EXPECT_THAT(Names(store_.snapshot()), ElementsAre("w"));

  const auto again = store_.snapshot().Lookup("w");
  ASSERT_TRUE(store_.Erase({"w"}).ok());
  EXPECT_TRUE(absl::IsAborted(Commit(kForever, Write("w", 3, again))));
}

TEST_F(TensorStoreTest, AReplacementTakesTheNewTtlOrNone) {
  Put("brief", 1, absl::Seconds(5));
  Put("renewed", 1, absl::Seconds(5));
  Put("renewed", 2, absl::Seconds(9));
  Put("kept", 1, absl::Seconds(5));
  Put("kept", 2);
  now_ = absl::Seconds(4);
  EXPECT_THAT(Names(store_.snapshot()), ElementsAre("brief", "kept", "renewed"));
  now_ = absl::Seconds(5);
  EXPECT_THAT(Names(store_.snapshot()), ElementsAre("kept", "renewed"));
  now_ = absl::Hours(1);
  store_.Expire();
  EXPECT_EQ(store_.size(), 1);
  EXPECT_EQ(budget_.used_bytes(), CostOf("kept"));
}

TEST_F(TensorStoreTest, NamesAtOrUnderALoadedPrefixAreReadOnly) {
  ASSERT_TRUE(store_.Preload(Write("model.w", 1)).ok());
  EXPECT_TRUE(absl::IsInvalidArgument(store_.Preload(Write("model.w", 2))));
  for (const char* name : {"model", "model.w", "model.new"}) {
    EXPECT_TRUE(absl::IsFailedPrecondition(store_.CheckWritable(name))) << name;
  }
  EXPECT_TRUE(store_.CheckWritable("model2").ok());
  Put("mine", 1);
  EXPECT_TRUE(absl::IsFailedPrecondition(store_.Erase({"mine", "model.w"}).status()));
  EXPECT_THAT(Names(store_.snapshot()), ElementsAre("mine", "model.w"));
}

TEST_F(TensorStoreTest, APrefixCoversItselfAndTheNamesUnderIt) {
  for (const char* name : {"old", "old-a", "old.a", "old.b.c", "older", "other"}) Put(name, 1);
  ASSERT_TRUE(store_.Preload(Write("model.w", 1)).ok());
  EXPECT_EQ(*store_.Erase({}, ""), 0);
  EXPECT_EQ(*store_.Erase({}, "old."), 0);
  EXPECT_TRUE(absl::IsFailedPrecondition(store_.Erase({"other"}, "model").status()));
  EXPECT_EQ(*store_.Erase({"old.a", "other"}, "old"), 4);
  EXPECT_THAT(Names(store_.snapshot()), ElementsAre("model.w", "old-a", "older"));
}

TEST_F(TensorStoreTest, APrefixNeverTakesHalfOfACommit) {
  constexpr int kCommits = 500;
  std::jthread writer([&] {
    for (int i = 0; i < kCommits; ++i) {
      const std::string fresh = absl::StrCat("p.", i);
      EXPECT_TRUE(Commit(kForever, Write("p.shared", i), Write(fresh, i)).ok());
    }
  });
  for (int i = 0; i < kCommits; ++i) {
    ASSERT_TRUE(store_.Erase({}, "p").ok());
    const Snapshot after = store_.snapshot();
    EXPECT_EQ(after.HasPrefix("p."), after.Lookup("p.shared") != nullptr);
  }
}

TEST(ReadOnlyPrefixTest, NoTensorCanHideIt) {
  MemoryBudget budget(kMiB);
  const TensorStore store(budget, {"net.layers.0"});
  for (const char* name : {"net", "net.layers"}) {
    EXPECT_TRUE(absl::IsFailedPrecondition(store.CheckWritable(name))) << name;
  }
  for (const char* name : {"ne", "net.layer", "net.layers.1"}) {
    EXPECT_TRUE(store.CheckWritable(name).ok()) << name;
  }
}

TEST_F(TensorStoreTest, ChecksNames) {
  const std::string digest = "sha256." + std::string(64, 'a');
  for (const std::string& name :
       std::vector<std::string>{"dense/kernel:0", "größe", digest, std::string(1024, 'x')}) {
    EXPECT_TRUE(store_.CheckWritable(name).ok()) << name;
  }
  for (const std::string& name : std::vector<std::string>{
           "", "a\nb", "a\x7f", "a\u0085", "sha256.abc", digest + "a", std::string(1025, 'x')}) {
    EXPECT_TRUE(absl::IsInvalidArgument(store_.CheckWritable(name))) << name;
  }
  EXPECT_EQ(Quoted("a\nö"), "'a\\nö'");
  EXPECT_EQ(std::string(ClipUtf8("aö", 2)), "a");
}

TEST_F(TensorStoreTest, ListsByPrefixFromAName) {
  for (const char* name : {"a", "b.1", "b.2", "b.3", "c"}) Put(name, 0);
  const Snapshot snapshot = store_.snapshot();
  EXPECT_THAT(Names(snapshot, "b."), ElementsAre("b.1", "b.2", "b.3"));
  EXPECT_THAT(Names(snapshot, "b.", "b.1"), ElementsAre("b.2", "b.3"));
  EXPECT_THAT(Names(snapshot, "", "b.25"), ElementsAre("b.3", "c"));
  EXPECT_THAT(Names(snapshot, "d"), IsEmpty());
  EXPECT_TRUE(snapshot.HasPrefix("b."));
  EXPECT_FALSE(snapshot.HasPrefix("a."));
  EXPECT_THAT(std::string(snapshot.Require("b.11").status().message()),
              HasSubstr("nearest is 'b.1'"));
}

TEST_F(TensorStoreTest, OldSnapshotsAgreeWithCopiesOfAMap) {
  std::mt19937 random(1);
  std::map<std::string, int> model;
  std::vector<std::pair<Snapshot, std::map<std::string, int>>> history;
  for (int step = 0; step < 3000; ++step) {
    const std::string name = absl::StrCat(random() % 200);
    if (random() % 3 == 0) {
      EXPECT_EQ(*store_.Erase({name}), static_cast<int>(model.erase(name)));
    } else {
      Put(name, model[name] = step);
    }
    if (step % 100 == 0) history.emplace_back(store_.snapshot(), model);
  }
  for (const auto& [snapshot, want] : history) {
    std::vector<std::pair<const std::string, int>> got;
    snapshot.List("", "", [&](const ResidentTensor& resident) {
      got.emplace_back(resident.name(), NumberIn(resident));
      return true;
    });
    EXPECT_THAT(got, testing::ElementsAreArray(want));
  }
}

TEST_F(TensorStoreTest, RacingUpdatesOfTwoNamesLoseNothingAndAreSeenTogether) {
  Put("a", 0);
  Put("b", 0);
  const auto count = [&] {
    for (int done = 0; done < 200;) {
      const Snapshot snapshot = store_.snapshot();
      const auto a = snapshot.Lookup("a");
      ASSERT_EQ(NumberIn(*a), NumberIn(*snapshot.Lookup("b")));
      const int next = NumberIn(*a) + 1;
      if (Commit(kForever, Write("a", next, a), Write("b", next)).ok()) ++done;
    }
  };
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) thread = std::thread(count);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(NumberIn(*store_.snapshot().Lookup("b")), 800);
  EXPECT_EQ(budget_.used_bytes(), 2 * CostOf("a"));
}

}  // namespace
}  // namespace halfpipe
