#include "kernels/cuda/driver/kernel_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

namespace fs = std::filesystem;

class KernelFolderTest : public ::testing::Test {
 protected:
  ~KernelFolderTest() override { fs::remove_all(root_); }

  std::vector<fs::path> Files() const { return {fs::directory_iterator(path_), {}}; }

  // Runs a program as a new server would, and returns how many kernels NVRTC compiled for it.
  int CompilesAfterRestart(const char* program, int ordinal = 0, int nvrtc_minor = 0) const {
    static int compiles;
    static int minor_version;
    compiles = 0;
    minor_version = nvrtc_minor;
    Driver driver = fake::FakeDriver();
    driver.nvrtcCompileProgram = [](auto... arguments) {
      ++compiles;
      return fake::FakeDriver().nvrtcCompileProgram(arguments...);
    };
    driver.nvrtcVersion = [](int* major, int* minor) {
      *major = 13;
      *minor = minor_version;
      return NVRTC_SUCCESS;
    };
    const auto gpu =
        OpenGpuDevice(driver, ordinal, std::make_shared<Compiler>(driver, kMiB, folder_)).value();
    EXPECT_EQ(DifferenceOn(*gpu, program, {{"x", RandomIntegers({DType::kF32, {64}}, 1)}}), "");
    return compiles;
  }

  const fs::path root_ = absl::StrCat(::testing::TempDir(), "kernel-folder-", getpid());
  const fs::path path_ = root_ / "not" / "there";
  const KernelFolder folder_{path_};
};

TEST_F(KernelFolderTest, ARestartCompilesOnlyForAnotherSourceGpuOrNvrtc) {
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 0);
  EXPECT_EQ(CompilesAfterRestart("x + 1"), 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2", /*ordinal=*/1), 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2", /*ordinal=*/0, /*nvrtc_minor=*/1), 1);
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_all);
}

TEST_F(KernelFolderTest, ADamagedKernelIsCompiledAndKeptAgain) {
  ASSERT_EQ(CompilesAfterRestart("x * 2"), 1);
  const fs::path file = Files().at(0);
  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 0);
}

TEST_F(KernelFolderTest, EveryTornOrAlteredFileIsAMiss) {
  const std::string image("co\0de", 5);
  folder_.Write("key", image);
  const fs::path file = Files().at(0);
  for (int place = 0, size = static_cast<int>(fs::file_size(file)); place < size; ++place) {
    ASSERT_EQ(folder_.Read("key"), image);
    std::fstream(file).seekp(place).put('#');
    EXPECT_EQ(folder_.Read("key"), std::nullopt) << place;
    folder_.Write("key", image);
    fs::resize_file(file, place);
    EXPECT_EQ(folder_.Read("key"), std::nullopt) << place;
    folder_.Write("key", image);
  }
}

TEST_F(KernelFolderTest, NothingElseUnderAKernelsNameIsRead) {
  folder_.Write("key", "image");
  const fs::path file = Files().at(0);
  fs::remove(file);
  folder_.Write("other", "another image");
  fs::rename(Files().at(0), file);
  EXPECT_EQ(folder_.Read("key"), std::nullopt);
  // Opening this would block.
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), S_IRWXU), 0);
  EXPECT_EQ(folder_.Read("key"), std::nullopt);
}

TEST_F(KernelFolderTest, RemovesTheLeastRecentlyUsedKernelsAndNoOtherFile) {
  const KernelFolder small(path_, /*limit_bytes=*/2500);
  const std::string image(1000, 'x');
  small.Write("read again", image);
  small.Write("not read", image);
  std::ofstream(path_ / "notes.kernel") << std::string(5000, 'y');
  for (const fs::path& file : Files()) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  }
  ASSERT_EQ(small.Read("read again"), image);
  small.Write("new", image);
  EXPECT_EQ(small.Read("not read"), std::nullopt);
  EXPECT_EQ(small.Read("read again"), image);
  EXPECT_EQ(small.Read("new"), image);
  EXPECT_TRUE(fs::exists(path_ / "notes.kernel"));
}

TEST_F(KernelFolderTest, WritersThatShareAFolderNeverReadAWrongKernel) {
  constexpr int kLimitBytes = 5000;
  const auto work = [&](int writer) {
    const KernelFolder own(path_, kLimitBytes);
    for (int i = 0; i < 100; ++i) {
      const std::string key(1, static_cast<char>('a' + (i + writer) % 7));
      const std::string image(1000, key.front());
      EXPECT_EQ(own.Read(key).value_or(image), image);
      own.Write(key, image);
    }
  };
  {
    const std::array threads = {std::jthread(work, 0), std::jthread(work, 1),
                                std::jthread(work, 2)};
  }
  EXPECT_GT(Files().size(), 0);
  EXPECT_LE(Files().size(), kLimitBytes / 1000);
}

TEST_F(KernelFolderTest, AFolderThatCannotBeMadeIsReportedAndCostsOnlyCompiles) {
  fs::create_directories(root_);
  std::ofstream(root_ / "not") << "a file";
  EXPECT_NE(folder_.MakeWritable().ToString().find(path_.string()), std::string::npos);
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 1);
  EXPECT_EQ(CompilesAfterRestart("x * 2"), 1);
  EXPECT_EQ(KernelFolder().MakeWritable(), absl::OkStatus());
}

}  // namespace
}  // namespace halfpipe::cuda
