#include "server/durable/data_directory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <thread>

#include "server/durable/backup.h"
#include "server/durable/load_directory.h"
#include "server/durable/testing/contents.h"
#include "server/durable/testing/simulated_disk.h"

namespace halfpipe::durable {
namespace {

using ::testing::HasSubstr;

static_assert(kChunkBytes == 8 * kMiB, "format version 1 fixes it, but its sample is too small to");

class DataDirectoryTest : public testing::Test {
 protected:
  DataDirectoryTest() {
    directory_ = *DataDirectory::Lock(path_);
    EXPECT_TRUE(directory_->List().ok() && directory_->BeginWriting().ok());
  }

  Edit Change() { return {*directory_, contents_}; }

  absl::Status Try(Edit& edit) {
    HP_RETURN_IF_ERROR(edit.Commit());
    contents_ = edit.after();
    return absl::OkStatus();
  }

  void Commit(Edit& edit) { ASSERT_EQ(Try(edit), absl::OkStatus()); }

  // A failure would print megabytes if they were compared by EXPECT_EQ.
  void ExpectWhole(const std::string& path) {
    const absl::StatusOr<Contents> found = ReadContents(path);
    ASSERT_EQ(found.status(), absl::OkStatus());
    EXPECT_TRUE(*found == contents_);
  }

  void CloseAndExpectWhole() {
    directory_ = nullptr;
    ExpectWhole(path_);
  }

  // As a server would start. It must change no file.
  std::string StartUpError(int64_t memory_limit = kGiB, std::vector<std::string> loaded = {}) {
    const Image before = ReadImage(path_);
    MemoryBudget budget(memory_limit);
    TensorStore store(budget, std::move(loaded));
    const absl::Status status = LoadDirectory(**DataDirectory::Lock(path_), budget, store).status();
    EXPECT_TRUE(ReadImage(path_) == before);
    return std::string(status.message());
  }

  void RunSql(const std::string& sql) {
    ASSERT_EQ(Database::Open(path_ + "/catalogue.db", Database::Access::kWrite)->RunScript(sql),
              absl::OkStatus());
  }

  const ScratchFolder folder_;
  // SQLite takes these characters for parts of a URI.
  const std::string path_ = folder_ / "new/data ?#%41";
  const char key_ = 0;
  std::unique_ptr<DataDirectory> directory_;
  Contents contents_;
};

TEST_F(DataDirectoryTest, IsItsOwnersAloneAndHasOneServer) {
  Commit(Change().Put("../w", Noise(kMiB, 1)));
  using std::filesystem::perms;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_.path())) {
    EXPECT_EQ(entry.status().permissions() & ~perms::owner_all, perms::none) << entry;
  }
  EXPECT_THAT(DataDirectory::Lock(path_).status().ToString(), HasSubstr("another server"));
}

TEST_F(DataDirectoryTest, RowsMayStraddleChunksAndOverflowAPiece) {
  constexpr int64_t kRow = 3 * kMiB;
  Commit(Change().Put("t", Noise(2 * kRow, 1), &key_));
  Commit(Change().Append("t", Noise(kRow, 2), "t", &key_));
  Commit(Change().Scatter("t", {2, 0, 1, 2}, Noise(4 * kRow, 3), &key_));
  ASSERT_TRUE(BackUp(path_, folder_ / "unmerged").ok());
  ExpectWhole(folder_ / "unmerged");
  ASSERT_EQ(TidyFully(*directory_), absl::OkStatus());
  EXPECT_LT(directory_->bytes(), 4 * kRow);
  CloseAndExpectWhole();
}

TEST_F(DataDirectoryTest, RandomChangesBesideMergesStayRightAndBounded) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  Commit(Change().Put("t", Noise(300'000, 0), &key_));
  {
    const std::jthread tidier([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        EXPECT_EQ(TidyFully(*directory_), absl::OkStatus());
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    });
    for (int step = 0; step < 600; ++step) {
      const int64_t bytes = std::ssize(contents_["t"]);
      if (step % 10 == 0) {
        Commit(Change().Put("t", contents_["t"].substr(0, 50'000 + below(bytes - 50'000)), &key_));
      } else if (step % 3 == 0) {
        Commit(Change().Append("t", Noise(1 + below(100'000), step), "t", &key_));
      } else {
        const std::vector<int64_t> ids{below(bytes / 20'000), below(bytes / 20'000)};
        Commit(Change().Scatter("t", ids, Noise(40'000, step), &key_));
      }
    }
  }
  ASSERT_EQ(TidyFully(*directory_), absl::OkStatus());
  EXPECT_LT(directory_->bytes(), 8 * kMiB) << "of 24 MB that were written";
  CloseAndExpectWhole();
}

TEST_F(DataDirectoryTest, SmallAppendsEndUpInFilesAndDeletingReturnsAllSpace) {
  const std::string rows = Noise(kChunkBytes + kMiB, 1);
  const HostBytes memory = MemoryOf(rows);
  for (int64_t end = 64 * kKiB; end <= std::ssize(rows); end += 64 * kKiB) {
    const DataDirectory::Change change{
        {{&key_, PiecesOfRun(memory, end - 64 * kKiB, end), {{"t", {DType::kU8, {end}}}}}}};
    const DataDirectory::Change* const pointer = &change;
    ASSERT_EQ(directory_->Commit({&pointer, 1}), absl::OkStatus());
  }
  contents_["t"] = rows;
  ASSERT_EQ(TidyFully(*directory_), absl::OkStatus());
  EXPECT_LT(FileBytes(path_ + "/catalogue.db"), 4 * kMiB);
  ASSERT_TRUE(BackUp(path_, folder_ / "copy").ok());
  ExpectWhole(folder_ / "copy");

  Commit(Change().Erase("t"));
  ASSERT_EQ(TidyFully(*directory_), absl::OkStatus());
  EXPECT_THAT(*ListFolder(path_ + "/pieces"), testing::IsEmpty());
  EXPECT_EQ(directory_->BytesOf(&key_), 0);
}

TEST_F(DataDirectoryTest, AFullDiskRefusesStoresButNotDeletes) {
  SimulatedDisk disk(folder_.path());
  disk.SetCapacity(4 * kMiB);
  Commit(Change().Put("a", Noise(3 * kMiB, 1)));
  EXPECT_TRUE(absl::IsResourceExhausted(Try(Change().Put("b", Noise(kMiB, 2)))));
  disk.SetCapacity(3 * kMiB + 200 * kKiB);
  EXPECT_TRUE(absl::IsResourceExhausted(Try(Change().Put("c", "small"))));
  Commit(Change().Erase("a"));
  Commit(Change().Put("b", Noise(kMiB, 2)));
  CloseAndExpectWhole();
}

TEST_F(DataDirectoryTest, ALogThatCannotGrowIsReused) {
  SimulatedDisk disk(folder_.path());
  int64_t room = 100 * kKiB;
  disk.SetHook([&](const SimulatedDisk::Operation& operation) {
    if (operation.verb == "write" && operation.path.ends_with(".db")) room = 100 * kKiB;
    if (operation.verb == "write" && operation.path.ends_with("-wal")) room -= operation.bytes;
    return operation.verb == "write" && room < 0 ? EDQUOT : 0;
  });
  for (int step = 0; step < 30; ++step) Commit(Change().Put("a", Noise(1000, step)));
  EXPECT_TRUE(absl::IsResourceExhausted(Try(Change().Put("a", Noise(200 * kKiB, 0)))));
  disk.SetHook(nullptr);
  CloseAndExpectWhole();
}

TEST_F(DataDirectoryTest, StartUpNamesWhatStopsItAndChangesNothing) {
  Commit(Change().Put("m.large", Noise(kMiB, 1)).Put("tiny", "some inline bytes"));
  const Image killed = ReadImage(path_);
  directory_ = nullptr;
  for (const Image& whole : {killed, ReadImage(path_)}) {
    const auto error_after = [&](const std::function<void(Image&)>& damage) {
      Image image = whole;
      damage(image);
      WriteImage(image, path_);
      return StartUpError();
    };
    const auto replace = [](const std::string& right, const std::string& wrong) {
      return [=](Image& image) {
        for (auto& [path, bytes] : image) {
          // The log has checksums of its own, and a frame that fails them ends it.
          const size_t at = path.ends_with("-wal") ? std::string::npos : bytes.find(right);
          if (at != std::string::npos) bytes.replace(at, wrong.size(), wrong);
        }
      };
    };
    const std::string file = "pieces/000000000001.bin";
    EXPECT_EQ(error_after([](Image&) {}), "");
    EXPECT_THAT(StartUpError(kMiB), HasSubstr("--memory_limit"));
    EXPECT_THAT(StartUpError(kGiB, {"m"}), testing::ContainsRegex("m.large.*--load"));
    EXPECT_THAT(error_after([&](Image& image) { image[file][99] ^= 1; }),
                testing::ContainsRegex("m.large.*checksum"));
    EXPECT_THAT(error_after([&](Image& image) { image[file].pop_back(); }),
                testing::ContainsRegex("m.large.*cut short"));
    EXPECT_THAT(error_after([&](Image& image) { image.erase(file); }), HasSubstr("m.large"));
    EXPECT_THAT(error_after([](Image& image) { image.erase("catalogue.db"); }),
                HasSubstr("catalogue.db is missing"));
    EXPECT_THAT(error_after([](Image& image) { image["catalogue.db"] = ""; }),
                HasSubstr("damaged"));
    if (whole.contains("catalogue.db-wal")) continue;
    EXPECT_THAT(error_after(replace("inline", "INLINE")), testing::ContainsRegex("tiny.*checksum"));
    EXPECT_THAT(error_after(replace("tinyu8", "tinyi8")), HasSubstr("checksum"));
    EXPECT_THAT(error_after(replace("SQLite", "sqlite")), HasSubstr("damaged"));
  }
}

TEST_F(DataDirectoryTest, ALostRowOrANewerFormatIsRefused) {
  Commit(Change().Put("a", "").Put("b", ""));
  directory_ = nullptr;
  RunSql("DELETE FROM tensors WHERE name = 'a'");
  EXPECT_THAT(StartUpError(), HasSubstr("checksum"));
  RunSql("PRAGMA user_version = 2; ALTER TABLE tensors ADD COLUMN extra");
  EXPECT_THAT(StartUpError(), HasSubstr("format version 2 is newer"));
}

TEST_F(DataDirectoryTest, ABackupHoldsOneMomentWhileItsFilesAreReplaced) {
  Commit(Change().Put("a", Noise(kMiB, 1)).Put("b", Noise(kMiB, 2)).Put("count", "1"));
  const Contents moment = contents_;
  {
    const ScratchFolder target;
    SimulatedDisk disk(target.path());
    disk.SetHook([&](const SimulatedDisk::Operation& operation) {
      if (operation.verb != "sync") return 0;
      if (operation.path.starts_with("backup/")) {
        Commit(Change().Put("a", Noise(kMiB, 3)).Put("b", Noise(kMiB, 4)).Put("count", "2"));
        EXPECT_EQ(TidyFully(*directory_), absl::OkStatus());
      }
      return 0;
    });
    ASSERT_EQ(BackUp(path_, target / "backup").status(), absl::OkStatus());
    disk.SetHook(nullptr);
    EXPECT_NE(contents_["count"], "1");

    const Image backup = ReadImage(target.path());
    ASSERT_EQ(RestoreBackup(target / "backup", folder_ / "restored").status(), absl::OkStatus());
    EXPECT_TRUE(ReadImage(target.path()) == backup);
  }
  EXPECT_TRUE(*ReadContents(folder_ / "restored") == moment);
  ASSERT_EQ(TidyFully(*directory_), absl::OkStatus());
  EXPECT_EQ(ListFolder(path_ + "/pieces")->size(), 2);
}

TEST_F(DataDirectoryTest, ACopyOverwritesNothingAndRefusesDamage) {
  Commit(Change().Put("precious", Noise(kMiB, 1)));
  ASSERT_TRUE(BackUp(path_, folder_ / "backup").ok());
  const auto error_of = [](const auto& result) { return result.status().ToString(); };
  EXPECT_THAT(error_of(BackUp(path_, folder_ / "backup")), HasSubstr("not empty"));
  EXPECT_THAT(error_of(RestoreBackup(folder_ / "backup", path_)), HasSubstr("not empty"));
  EXPECT_THAT(error_of(RestoreBackup(path_, folder_ / "copy")), HasSubstr("in use"));
  EXPECT_THAT(error_of(BackUp(folder_ / "none", folder_ / "copy")), HasSubstr("no catalogue.db"));

  Image image = ReadImage(folder_ / "backup");
  image["pieces/000000000001.bin"][0] ^= 1;
  WriteImage(image, folder_ / "backup");
  EXPECT_THAT(error_of(RestoreBackup(folder_ / "backup", folder_ / "copy")), HasSubstr("precious"));
  EXPECT_THAT(*ListFolder(folder_ / "copy"), testing::IsEmpty());

  WriteImage({{kUnfinishedCopyName, ""}}, folder_ / "copy");
  EXPECT_THAT(error_of(ReadContents(folder_ / "copy")), HasSubstr("did not finish"));
}

}  // namespace
}  // namespace halfpipe::durable
