// One script of stores, deletes, merges and restarts. The power is cut before each of its file
// operations, and each operation fails in turn.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/durable/backup.h"
#include "server/durable/testing/contents.h"
#include "server/durable/testing/simulated_disk.h"

namespace halfpipe::durable {
namespace {

using Operation = SimulatedDisk::Operation;
using ::testing::IsEmpty;

constexpr int64_t kFileBytes = kMostInlineBytes + 1;
constexpr SimulatedDisk::Luck kLucks[] = {
    {false, false}, {true, false}, {false, true}, {true, true}};

// As in "sync data/pieces/N.bin".
std::string KindOf(const Operation& operation) {
  const std::string& path = operation.path;
  return absl::StrCat(operation.verb, " ", path.ends_with(".bin") ? "data/pieces/N.bin" : path);
}

uint64_t DigestOf(const std::map<std::string, std::string>& files) {
  std::string text;
  for (const auto& [name, bytes] : files) {
    absl::StrAppend(&text, name, " ", Checksum(std::as_bytes(std::span(bytes))), "\n");
  }
  return Checksum(std::as_bytes(std::span(text)));
}

class Script {
 public:
  // `verdict` is the disk's hook.
  explicit Script(const std::function<int(Script&, const Operation&)>& verdict) {
    disk_.SetHook([&](const Operation& operation) { return verdict(*this, operation); });
    const std::string rows = Noise(kFileBytes, 1);
    Restart();
    Do([&](Edit& edit) { edit.Put("small", "abc").Put("empty", "").Put("table", rows, &key_); });
    Do([&](Edit& edit) { edit.Append("table", Noise(900, 2), "longer", &key_).Put("small", "d"); });
    Do([&](Edit& edit) { edit.Erase("longer"); });
    Do([&](Edit& edit) { edit.Scatter("table", {7, 1, 7}, Noise(300, 3), &key_); });
    Restart();
    Do([&](Edit& edit) { edit.Scatter("table", {1, 0}, Noise(kFileBytes - 1, 4), &key_); });
    // So many pieces that their merge takes two transactions.
    Do([&](Edit& edit) {
      edit.Put("busy", Noise(40, 5), &other_key_);
      for (int64_t id = 0; id < 40; ++id) edit.Scatter("busy", {id}, "x", &other_key_);
    });
    Tidy();  // merges both tables
    Do([&](Edit& edit) { edit.Erase("table").Put("other", rows); });
    Tidy();
    directory_ = nullptr;
    disk_.SetHook(nullptr);
    CutPower("at the end");
    CheckCuts();
  }

  // Notes what each kind of power cut would leave now. The images are opened at the end, since
  // SQLite may be holding its own locks here.
  void CutPower(const std::string& when) {
    for (const SimulatedDisk::Luck luck : kLucks) {
      Image image = disk_.AfterPowerCut(luck);
      const uint64_t digest = DigestOf(image);
      if (!Recovered().contains(digest)) images_.try_emplace(digest, std::move(image));
      Cut& cut = cuts_.emplace_back(
          absl::StrCat(when, ", with luck ", luck.keeps_entries, luck.keeps_contents), digest);
      for (const Contents& contents : allowed_) cut.allowed.insert(DigestOf(contents));
    }
  }

  std::vector<std::string> problems;
  std::vector<absl::Status> refusals;

 private:
  struct Cut {
    Cut(std::string moment, uint64_t digest) : when(std::move(moment)), image(digest) {}

    std::string when;
    uint64_t image;
    std::set<uint64_t> allowed;
  };

  // The contents of each image, both by their digests. Many recur.
  static std::map<uint64_t, absl::StatusOr<uint64_t>>& Recovered() {
    static std::map<uint64_t, absl::StatusOr<uint64_t>> recovered;
    return recovered;
  }

  void CheckCuts() {
    const ScratchFolder copy;
    for (const Cut& cut : cuts_) {
      if (!Recovered().contains(cut.image)) {
        WriteImage(images_.at(cut.image), copy.path());
        const absl::StatusOr<Contents> found = ReadContents(copy / "data");
        Recovered()[cut.image] =
            found.ok() ? absl::StatusOr<uint64_t>(DigestOf(*found)) : found.status();
      }
      const absl::StatusOr<uint64_t>& found = Recovered()[cut.image];
      if (found.ok() && cut.allowed.contains(*found)) continue;
      problems.push_back(cut.when + ": " +
                         (found.ok() ? "wrong tensors" : found.status().ToString()));
      return;
    }
  }

  void Restart() {
    directory_ = nullptr;
    const absl::Status status = [&] {
      HP_ASSIGN_OR_RETURN(auto directory, DataDirectory::Lock(folder_ / "data"));
      std::map<std::string, int64_t> storages;
      HP_ASSIGN_OR_RETURN(const Contents found, ReadContents(*directory, &storages));
      if (std::ranges::count(allowed_, found) == 0) problems.emplace_back("wrong after a restart");
      if (found.contains("table")) directory->SetKey(storages["table"], &key_);
      HP_RETURN_IF_ERROR(directory->BeginWriting());
      allowed_ = {found};
      directory_ = std::move(directory);
      return absl::OkStatus();
    }();
    // An operator tries once more.
    if (!status.ok() && !std::exchange(has_retried_, true)) Restart();
  }

  // A refused change may still be found, whole, until another is acknowledged.
  void Do(const std::function<void(Edit&)>& make) {
    if (directory_ == nullptr) return;
    for (int attempt = 0; attempt < 2; ++attempt) {
      Edit edit(*directory_, allowed_.front());
      make(edit);
      allowed_.push_back(edit.after());
      const absl::Status status = edit.Commit();
      if (status.ok()) {
        allowed_ = {edit.after()};
        return;
      }
      refusals.push_back(status);
      directory_->Tidy().IgnoreError();
      CutPower("after a refusal");
    }
    directory_ = nullptr;
  }

  void Tidy() {
    if (directory_ != nullptr) TidyFully(*directory_).IgnoreError();
  }

  const ScratchFolder folder_;
  SimulatedDisk disk_{folder_.path()};
  const char key_ = 0;
  const char other_key_ = 0;
  bool has_retried_ = false;
  std::vector<Cut> cuts_;
  std::map<uint64_t, Image> images_;
  std::unique_ptr<DataDirectory> directory_;
  // What was acknowledged, and then each change that may or may not have happened.
  std::vector<Contents> allowed_{Contents()};
};

std::vector<std::string> OperationsOfTheScript() {
  std::vector<std::string> kinds;
  const Script script([&](Script&, const Operation& operation) {
    kinds.push_back(KindOf(operation));
    return 0;
  });
  return kinds;
}

// `skipped` is a kind of sync that does nothing.
std::vector<std::string> ProblemsOfCutsEverywhere(const std::string& skipped = "") {
  return Script([&](Script& script, const Operation& operation) {
           if (operation.verb != "read") script.CutPower("before " + KindOf(operation));
           return KindOf(operation) == skipped ? SimulatedDisk::kSkip : 0;
         })
      .problems;
}

TEST(PowerCut, LeavesTheDirectoryWholeAtEveryMoment) {
  EXPECT_THAT(ProblemsOfCutsEverywhere(), IsEmpty());
}

TEST(PowerCut, LosesDataWithoutAnyOneKindOfSync) {
  std::set<std::string> syncs;
  for (const std::string& kind : OperationsOfTheScript()) {
    if (kind.starts_with("sync")) syncs.insert(kind);
  }
  EXPECT_THAT(syncs,
              testing::ElementsAre("sync .", "sync data", "sync data/catalogue.db",
                                   "sync data/catalogue.db-wal", "sync data/catalogue.db.new",
                                   "sync data/pieces", "sync data/pieces/N.bin"));
  for (const std::string& sync : syncs) {
    EXPECT_THAT(ProblemsOfCutsEverywhere(sync), testing::Not(IsEmpty())) << sync;
  }
}

TEST(PowerCut, KeepsWhatARestartFoundOnlyInThePageCache) {
  const ScratchFolder first;
  auto directory = *DataDirectory::Lock(first / "data");
  ASSERT_TRUE(directory->List().ok() && directory->BeginWriting().ok());
  const Image empty = ReadImage(first.path());
  ASSERT_TRUE(Edit(*directory, {}).Put("a", "1").Commit().ok());

  // The log is as a server left it that was killed before its sync.
  const ScratchFolder second;
  WriteImage(empty, second.path());
  const SimulatedDisk disk(second.path());
  const std::string log = "data/catalogue.db-wal";
  std::ofstream(second / log, std::ios::binary) << ReadImage(first.path()).at(log);
  const auto restarted = *DataDirectory::Lock(second / "data");
  ASSERT_EQ(*ReadContents(*restarted), (Contents{{"a", "1"}}));
  ASSERT_TRUE(restarted->BeginWriting().ok());

  const ScratchFolder third;
  WriteImage(disk.AfterPowerCut({}), third.path());
  EXPECT_EQ(*ReadContents(third / "data"), (Contents{{"a", "1"}}));
}

struct Fault {
  int error;
  bool lasts;
  absl::StatusCode code;
};

class FailingOperation : public testing::TestWithParam<Fault> {};

TEST_P(FailingOperation, LosesNothing) {
  const auto [error, lasts, code] = GetParam();
  const std::vector<std::string> kinds = OperationsOfTheScript();
  size_t refusals = 0;
  for (size_t failing = 0; failing < kinds.size(); ++failing) {
    if (error == ENOSPC && kinds[failing].starts_with("read")) continue;
    size_t index = 0;
    const Script script([&](Script&, const Operation&) {
      const size_t now = index++;
      return now == failing || (lasts && now > failing) ? error : 0;
    });
    SCOPED_TRACE(absl::StrCat("operation ", failing, ": ", kinds[failing]));
    ASSERT_THAT(script.problems, IsEmpty());
    // After a passing fault, the same store succeeds.
    EXPECT_LE(script.refusals.size(), lasts ? 2 : 1);
    for (const absl::Status& refusal : script.refusals) EXPECT_EQ(refusal.code(), code) << refusal;
    refusals += script.refusals.size();
  }
  EXPECT_GT(refusals, 10);
}

INSTANTIATE_TEST_SUITE_P(PowerCut, FailingOperation,
                         testing::Values(Fault{EIO, false, absl::StatusCode::kUnavailable},
                                         Fault{EIO, true, absl::StatusCode::kUnavailable},
                                         Fault{ENOSPC, false,
                                               absl::StatusCode::kResourceExhausted}));

TEST(PowerCut, LeavesABackupWholeOrRefused) {
  const ScratchFolder source;
  auto directory = *DataDirectory::Lock(source.path());
  ASSERT_TRUE(directory->List().ok() && directory->BeginWriting().ok());
  Edit edit(*directory, {});
  ASSERT_TRUE(edit.Put("small", "abc").Put("large", Noise(kFileBytes, 1)).Commit().ok());

  // Returns whether every power cut left it so, and whole once it was reported as done.
  const auto is_safe = [&](const std::string& skipped) {
    const ScratchFolder target;
    SimulatedDisk disk(target.path());
    bool is_right = true;
    const auto cut_power = [&](bool is_done) {
      for (const SimulatedDisk::Luck luck : kLucks) {
        const ScratchFolder copy;
        WriteImage(disk.AfterPowerCut(luck), copy.path());
        const bool is_taken = FileBytes(copy / "data/catalogue.db") > 0;
        if (!is_taken && !is_done) continue;
        is_right = is_right && ReadContents(copy / "data").value_or(Contents()) == edit.after();
      }
    };
    disk.SetHook([&](const Operation& operation) {
      if (operation.verb == "sync") cut_power(/*is_done=*/false);
      return KindOf(operation) == skipped ? SimulatedDisk::kSkip : 0;
    });
    EXPECT_TRUE(BackUp(source.path(), target / "data").ok());
    cut_power(/*is_done=*/true);
    return is_right;
  };
  EXPECT_TRUE(is_safe(""));
  for (const char* sync : {"sync .", "sync data", "sync data/unfinished-copy.db",
                           "sync data/pieces", "sync data/pieces/N.bin"}) {
    EXPECT_FALSE(is_safe(sync)) << sync;
  }
}

}  // namespace
}  // namespace halfpipe::durable
