// The limits and files that the server starts with.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/memory.h"
#include "server/memory/byte_size.h"
#include "server/memory/host_limits.h"
#include "server/memory/huge_pages.h"
#include "server/store/load.h"

namespace halfpipe {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

TEST(ByteSizeTest, ReadsAndWritesUnits) {
  const std::map<std::string, int64_t> sizes = {{"512MiB", 512 * kMiB},
                                                {"8Gi", 8 * kGiB},
                                                {"1.5GB", 1'500'000'000},
                                                {"100", 100},
                                                {"2 kib", 2048}};
  ByteSize size;
  std::string error;
  for (const auto& [text, bytes] : sizes) {
    ASSERT_TRUE(AbslParseFlag(text, &size, &error)) << text;
    EXPECT_EQ(size.bytes, bytes);
  }
  for (const char* text : {"", "MiB", "0", "-1GiB", "1XB", "1iB", "1kmb", "99999999TiB"}) {
    EXPECT_FALSE(AbslParseFlag(text, &size, &error)) << text;
  }
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 * kGiB / 2), "1.50 GiB");
  EXPECT_EQ(AbslUnparseFlag({64 * kMiB}), "64MiB");
}

TEST(HugePagesTest, TensorsInOneBlockKeepTheirElementsAndAnOwnerEach) {
  constexpr int64_t kBytes = kMiB + 100;
  std::vector<FileTensor> tensors(5);
  for (int fill = 1; FileTensor & each : tensors) {
    each.tensor = *Tensor::Allocate({DType::kF16, {kBytes / 2}});
    std::memset(each.tensor.mutable_data(), fill++, kBytes);
  }
  GatherOnHugePages(tensors);
  EXPECT_EQ(tensors[1].tensor.data() - tensors[0].tensor.data(), kMiB + sysconf(_SC_PAGESIZE));
  tensors[2] = {};
  for (const int index : {0, 1, 3, 4}) {
    const Tensor& tensor = tensors[index].tensor;
    EXPECT_EQ(std::count(tensor.data(), tensor.data() + kBytes, std::byte(index + 1)), kBytes);
    EXPECT_TRUE(IsSoleOwner(tensor.shared_data()));
  }
}

TEST(HostLimitsTest, ThreadsMaySpinOnlyWithCoresAndQuotaToSpare) {
  const int cores = DefaultThreads({});
  EXPECT_TRUE(HasCpuToSpare({}, cores));
  EXPECT_TRUE(HasCpuToSpare({.cpus = cores}, cores));
  EXPECT_FALSE(HasCpuToSpare({}, cores + 1));
  EXPECT_FALSE(HasCpuToSpare({.cpus = 0.5}, 1));
  EXPECT_FALSE(HasCpuToSpare({.cpus = cores - 0.5}, cores));
}

TEST(MemoryBudgetTest, RefusesWithTheAmountTheLimitAndTheFlag) {
  MemoryBudget budget(8 * kMiB);
  Reservation held = *budget.Reserve(6 * kMiB, "");
  const absl::Status status = budget.Reserve(3 * kMiB, "the call").status();
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(MessageOf(status), AllOf(HasSubstr("the call needs 3 MiB"), HasSubstr("8 MiB"),
                                       HasSubstr("--memory_limit")));
  held.Split(kMiB);
  held.Join(*budget.Reserve(3 * kMiB, ""));
  EXPECT_EQ(budget.used_bytes(), 8 * kMiB);
  held = {};
  EXPECT_EQ(budget.used_bytes(), 0);
}

TEST(MemoryBudgetTest, ANegativeOverdraftStaysFree) {
  MemoryBudget budget(8 * kMiB);
  EXPECT_THAT(MessageOf(budget.Reserve(7 * kMiB, "it", -2 * kMiB).status()),
              HasSubstr("it needs 9 MiB"));
  EXPECT_EQ(budget.Reserve(6 * kMiB, "it", -2 * kMiB)->bytes(), 6 * kMiB);
}

TEST(MemoryBudgetTest, MemoryKeptForReuseGivesWay) {
  MemoryBudget budget(64 * kMiB);
  ASSERT_TRUE(AllocateBytes(8 * kMiB).ok());
  EXPECT_GE(IdleMemoryBytes(), 8 * kMiB);
  const absl::StatusOr<Reservation> held = budget.Reserve(60 * kMiB, "");
  ASSERT_TRUE(held.ok());
  EXPECT_LE(IdleMemoryBytes(), 4 * kMiB);
}

class FolderTest : public testing::Test {
 protected:
  FolderTest() { std::filesystem::create_directories(root_); }
  ~FolderTest() override { std::filesystem::remove_all(root_); }

  void WriteFile(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  absl::Status LoadZeros(const std::string& name, const Shape& shape) {
    const std::vector<double> zeros(ElementCount(shape));
    const std::string path = root_ / "zeros.npy";
    EXPECT_TRUE(WriteNpy(path, *Tensor::FromValues({DType::kF32, shape}, zeros)).ok());
    return Load({name, path}, DType::kF16, budget_, store_).status();
  }

  const std::filesystem::path root_ = absl::StrCat(testing::TempDir(), "store_test.", getpid());
  MemoryBudget budget_{kMiB};
  TensorStore store_{budget_};
};

TEST_F(FolderTest, TakesTheTightestLimitsOfCgroupV2) {
  WriteFile("proc/self/cgroup", "0::/pod/container\n");
  WriteFile("sys/fs/cgroup/pod/memory.max", "4000\n");
  WriteFile("sys/fs/cgroup/pod/cpu.max", "max 100000\n");
  WriteFile("sys/fs/cgroup/pod/container/memory.max", "max\n");
  WriteFile("sys/fs/cgroup/pod/container/cpu.max", "150000 100000\n");
  const CgroupLimits limits = ReadCgroupLimits(root_);
  EXPECT_EQ(limits.cpus, 1.5);
  EXPECT_EQ(DefaultThreads(limits), 1);
  EXPECT_EQ(DefaultMemoryLimit(limits), 3000);
}

TEST_F(FolderTest, ReadsCgroupV1FromTheRootOfAContainersMount) {
  WriteFile("proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  WriteFile("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  WriteFile("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  WriteFile("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  EXPECT_EQ(ReadCgroupLimits(root_).memory_bytes, 8000);
  EXPECT_EQ(ReadCgroupLimits(root_).cpus, 0.5);
  EXPECT_EQ(DefaultThreads(ReadCgroupLimits(root_)), 1);
  WriteFile("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(ReadCgroupLimits(root_).cpus, std::nullopt);
}

TEST_F(FolderTest, LoadsWithinTheBudget) {
  ASSERT_TRUE(LoadZeros("w", {300, 1000}).ok());
  EXPECT_EQ(store_.snapshot().Find("w"), (TensorType{DType::kF16, {300, 1000}}));
  const int64_t used = budget_.used_bytes();
  EXPECT_EQ(used, 600'000 + ResidentTensor::OverheadBytes("w", {DType::kF16, {300, 1000}}));
  EXPECT_THAT(MessageOf(LoadZeros("v", {300, 1000})),
              AllOf(HasSubstr("zeros.npy"), HasSubstr("--memory_limit")));
  EXPECT_EQ(budget_.used_bytes(), used);
  EXPECT_THAT(MessageOf(ParseLoadSources("a=x.npy,y.npy").status()), HasSubstr("'y.npy'"));
}

}  // namespace
}  // namespace halfpipe
