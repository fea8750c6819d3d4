// Calls on an engine that has a data directory.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/durable/data_directory.h"
#include "server/durable/testing/simulated_disk.h"
#include "server/engine/testing/state_test.h"

namespace halfpipe {
namespace {

using durable::SimulatedDisk;

Request Scattering(const std::string& name, const std::vector<double>& rows, const Ids& ids) {
  const Tensor where = *Tensor::FromValues({DType::kI64, {std::ssize(rows)}}, rows);
  return {"scatter(t, where, rows)",
          {{"t", ResidentName{name}}, {"where", where}, {"rows", RowsOf(ids)}},
          {{"result", name}}};
}

Request Brief(Request request) {
  request.ttl = absl::Hours(1);
  return request;
}

Request Renaming(const std::string& from, const std::string& to) {
  return {"t", {{"t", ResidentName{from}}}, {{"result", to}}};
}

void Eventually(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

class DurabilityTest : public StateTest {
 protected:
  DurabilityTest() {
    disk_.SetHook([this](const SimulatedDisk::Operation& operation) {
      if (operation.verb == "write") written_ += operation.bytes;
      if (operation.verb != "sync") return 0;
      const bool is_log = operation.path.ends_with("-wal");
      if (is_log || operation.path.ends_with(".bin")) {
        ++(is_log ? log_syncs_ : file_syncs_);
        Eventually([&] { return !(is_log ? holds_log_ : holds_files_); });
      }
      return sync_error_.load();
    });
    Open(folder_ / "data");
  }

  void TearDown() override {
    StateTest::TearDown();
    engine_.reset();
    directory_ = nullptr;
  }

  void Open(const std::string& path) {
    StartEngine();
    directory_ = *durable::DataDirectory::Lock(path);
    ASSERT_EQ(engine_->Persist(*directory_).status(), absl::OkStatus());
  }

  // Restarts from what was synced.
  void CutPower() {
    engine_->WaitUntilIdle();
    const durable::Image image = disk_.AfterPowerCut({});
    const std::string name = std::filesystem::path(directory_->path()).filename();
    TearDown();
    const std::string next = absl::StrCat("data", ++restarts_);
    const durable::ScratchFolder copy;
    durable::WriteImage(image, copy.path());
    std::filesystem::copy(copy / name, folder_ / next, std::filesystem::copy_options::recursive);
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_ / next)) {
      ASSERT_TRUE(durable::SyncPath(entry.path()).ok());
    }
    ASSERT_TRUE(durable::SyncPath(folder_.path()).ok());
    Open(folder_ / next);
  }

  void Do(Request request) { ASSERT_EQ(StatusOf(std::move(request)), absl::OkStatus()); }

  std::future<absl::Status> Begin(Request request) {
    return std::async(std::launch::async, [client = Start(std::move(request))] {
      return client->AwaitOutputs().status();
    });
  }

  absl::StatusOr<int> Erase(std::vector<std::string> names, std::string prefix = "") {
    const auto count = std::make_shared<std::promise<absl::StatusOr<int>>>();
    engine_->Erase(std::move(names), std::move(prefix),
                   [count](absl::StatusOr<int> result) { count->set_value(std::move(result)); });
    return count->get_future().get();
  }

  std::vector<std::string> Names() {
    std::vector<std::string> names;
    engine_->store().snapshot().ForEachName("", [&](absl::string_view name) {
      names.emplace_back(name);
      return true;
    });
    return names;
  }

  // Begins a store, and returns once it waits for a sync that is held.
  std::future<absl::Status> BeginHeld(Request request, bool at_log = true) {
    std::atomic<int>& syncs = at_log ? log_syncs_ : file_syncs_;
    (at_log ? holds_log_ : holds_files_) = true;
    const int before = syncs;
    std::future<absl::Status> result = Begin(std::move(request));
    Eventually([&] { return syncs > before; });
    return result;
  }

  const durable::ScratchFolder folder_;
  SimulatedDisk disk_{folder_.path()};
  std::unique_ptr<durable::DataDirectory> directory_;
  int restarts_ = 0;
  std::atomic<int64_t> written_ = 0;
  std::atomic<int> log_syncs_ = 0;
  std::atomic<int> file_syncs_ = 0;
  std::atomic<bool> holds_log_ = false;
  std::atomic<bool> holds_files_ = false;
  std::atomic<int> sync_error_ = 0;
};

TEST_F(DurabilityTest, AppendsAndScattersWriteOnlyTheirRowsAndVersionsShareThem) {
  Ids ids = Counting(0, 1000);
  Do(Putting("t", ids));
  for (int round = 0; round < 2; ++round) {
    written_ = 0;
    Do(Scattering("t", {5, 900, 5}, {-5, -900, round}));
    ids[5] = round, ids[900] = -900;
    Do(Appending("t", {7}, "t"));
    ids.push_back(7);
    Do(Appending("t", {8}, "longer"));
    EXPECT_LT(written_, 200 * kKiB);
    const int64_t used = engine_->budget().used_bytes();
    CutPower();
    EXPECT_LE(engine_->budget().used_bytes(), used);
    EXPECT_EQ(AddressOf("t"), AddressOf("longer"));
    EXPECT_EQ(Read("t"), ids);
    EXPECT_EQ(Read("longer"), ids + Ids{8});
    EXPECT_EQ(*Erase({"longer"}), 1);
  }
}

TEST_F(DurabilityTest, AnInterleavedMatrixIsWrittenInRowMajorOrder) {
  Do(Brief(Putting("brief", Counting(0, 100))));
  const TensorHandle tensor = engine_->store().snapshot().Lookup("brief")->Read().handle;
  engine_->WaitUntilIdle();
  Eventually([&] { return tensor.storage()->Rearrange({4, kRowBytes / 4}, kGiB, kGiB) > 0; });
  Do(Appending("brief", {7}, "kept"));
  CutPower();
  EXPECT_EQ(Read("kept"), Counting(0, 100) + Ids{7});
}

TEST_F(DurabilityTest, ATtlTouchesNoDiskUnlessItReplacesADurableTensor) {
  Do(Putting("t", {1}));
  written_ = 0;
  Do(Brief(Putting("brief", {2})));
  Do(Brief(Putting("other", {2})));
  EXPECT_EQ(*Erase({"other", "none"}), 1);
  EXPECT_EQ(written_, 0);
  Do(Brief(Putting("t", {3})));
  CutPower();
  EXPECT_THAT(Names(), testing::IsEmpty());
}

TEST_F(DurabilityTest, CallsSeeOnlyWhatIsDurableAndThoseThatWaitShareASync) {
  Do(Putting("t", {1}));
  std::vector<std::future<absl::Status>> stores;
  stores.push_back(BeginHeld(Putting("t", {2})));
  // More than there are workers, and each is queued once Commit() returns.
  std::vector<std::shared_ptr<Client>> waiting;
  for (int index = 0; index < 8; ++index) {
    waiting.push_back(Start(Putting(absl::StrCat("p.", index), {index})));
    ASSERT_TRUE(waiting.back()->AwaitComputed().ok());
    waiting.back()->call->Commit(waiting.back());
  }
  EXPECT_EQ(Read("t"), Ids{1});
  Do(Brief(Putting("brief", {3})));
  EXPECT_THAT(Names(), testing::ElementsAre("brief", "t"));
  const int syncs = log_syncs_;
  holds_log_ = false;
  engine_->WaitUntilIdle();
  EXPECT_EQ(log_syncs_, syncs + 1);
  EXPECT_EQ(Read("t"), Ids{2});

  EXPECT_EQ(*Erase({"brief"}, "p"), 9);
  EXPECT_EQ(log_syncs_, syncs + 2);
  CutPower();
  EXPECT_THAT(Names(), testing::ElementsAre("t"));
}

TEST_F(DurabilityTest, ALargeStoreHoldsUpNoSmallOneAndCanBeCancelled) {
  const auto client = Start(Putting("large", Counting(0, 100)));
  ASSERT_TRUE(client->AwaitComputed().ok());
  holds_files_ = true;
  const int before = file_syncs_;
  auto large = std::async(std::launch::async, [&] { return client->Commit(); });
  Eventually([&] { return file_syncs_ > before; });
  Do(Putting("small", {1}));
  client->call->Cancel(absl::CancelledError());
  holds_files_ = false;
  EXPECT_TRUE(absl::IsCancelled(large.get()));
  Eventually([&] { return durable::ListFolder(directory_->path() + "/pieces")->empty(); });
  CutPower();
  EXPECT_THAT(Names(), testing::ElementsAre("small"));
}

TEST_F(DurabilityTest, AnAppendWhoseBaseIsDeletedMeanwhileWritesThatToo) {
  Do(Putting("t", Counting(0, 20)));
  auto append = BeginHeld(Appending("t", Counting(20, 100), "longer"), /*at_log=*/false);
  EXPECT_EQ(*Erase({"t"}), 1);
  holds_files_ = false;
  EXPECT_EQ(append.get(), absl::OkStatus());
  CutPower();
  EXPECT_EQ(Read("longer"), Counting(0, 120));
}

TEST_F(DurabilityTest, AnUpdateThatIsOvertakenWhileItWritesRunsAgain) {
  Do(Putting("t", Counting(0, 20)));
  auto append = BeginHeld(Appending("t", Counting(20, 100), "t"), /*at_log=*/false);
  Do(Putting("t", {7}));
  holds_files_ = false;
  EXPECT_EQ(append.get(), absl::OkStatus());
  CutPower();
  EXPECT_EQ(Read("t"), Ids{7} + Counting(20, 100));
}

TEST_F(DurabilityTest, AnUploadIsWrittenWhileItArrivesAndOnlyOnce) {
  const Tensor rows = RowsOf(Counting(0, 2500));
  const auto client = Start({"x", {{"x", rows.type()}}, {{"result", "t"}}});
  Tensor room = client->AwaitRoom().at("x");
  std::copy_n(rows.data(), rows.bytes(), room.mutable_data());
  room = {};
  written_ = 0;
  client->call->InputArrived("x", rows.elements() - 1);
  Eventually([&] { return written_ >= durable::kChunkBytes; });
  client->call->InputArrived("x", rows.elements());
  ASSERT_EQ(client->AwaitOutputs().status(), absl::OkStatus());
  EXPECT_LT(written_, rows.bytes() + 100 * kKiB);
  CutPower();
  EXPECT_EQ(Read("t"), Counting(0, 2500));
}

TEST_F(DurabilityTest, AFailingDiskRefusesChangesAndReadsGoOn) {
  const Ids ids = Counting(0, 100);
  Do(Putting("t", ids));
  for (const auto& [error, code] : {std::pair(EIO, absl::StatusCode::kUnavailable),
                                    {ENOSPC, absl::StatusCode::kResourceExhausted}}) {
    sync_error_ = error;
    for (const Request& request : {Putting("t", Counting(1, 100)), Appending("t", {1}, "t"),
                                   Scattering("t", {0}, {9}), Brief(Putting("t", {1}))}) {
      EXPECT_EQ(StatusOf(request).code(), code);
    }
    EXPECT_EQ(Erase({"t"}).status().code(), code);
    EXPECT_EQ(Read("t"), ids);
  }
  sync_error_ = 0;
  Do(Appending("t", {2}, "t"));
  CutPower();
  EXPECT_EQ(Read("t"), ids + Ids{2});
}

TEST_F(DurabilityTest, AfterRacingCallsTheDiskHoldsWhatMemoryDoes) {
  const auto race = [&](int seed) {
    std::mt19937 random(seed);
    const auto name = [&] { return std::string(1, "abc"[random() % 3]); };
    for (int step = 0; step < 40; ++step) {
      const int32_t id = seed * 1000 + step;
      const std::string from = name();
      const Request requests[] = {Putting(from, Counting(id, random() % 2 == 0 ? 12 : 70)),
                                  Appending(from, {id}, from),
                                  Appending(from, {id}, name()),
                                  Scattering(from, {1, 0}, {id, -id}),
                                  Renaming(from, name()),
                                  {"t[:10]", {{"t", ResidentName{from}}}, {{"result", name()}}}};
      const size_t choice = random() % (std::size(requests) + 1);
      const absl::Status status =
          choice == std::size(requests)
              ? Erase({from}).status()
              : StatusOf(random() % 5 == 0 ? Brief(requests[choice]) : requests[choice]);
      EXPECT_TRUE(status.ok() || absl::IsNotFound(status)) << status;
    }
  };
  for (int round = 0; round < 6; ++round) {
    {
      std::vector<std::jthread> threads;
      for (int index = 1; index <= 3; ++index) threads.emplace_back(race, 3 * round + index);
    }
    std::map<std::string, Ids> kept;
    for (const std::string& name : Names()) {
      if (engine_->store().snapshot().Lookup(name)->expiry() != absl::InfiniteDuration()) continue;
      kept[name] = Read(name);
    }
    CutPower();
    ASSERT_EQ(Names().size(), kept.size());
    for (const auto& [name, ids] : kept) ASSERT_EQ(Read(name), ids) << name;
  }
}

}  // namespace
}  // namespace halfpipe
