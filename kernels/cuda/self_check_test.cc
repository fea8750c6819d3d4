#include "kernels/cuda/self_check.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/fake_gpus.h"

namespace halfpipe::cuda {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class SelfCheckTest : public ::testing::Test {
 protected:
  ~SelfCheckTest() override { fake::SetFaults({}); }

  const SelfCheck& CheckOf(FastPath path) const {
    return checks_.at(std::ranges::find(checks_, path, &SelfCheck::path) - checks_.begin());
  }

  // The kernels that the check needs only because of its fast path.
  static std::vector<std::string> OwnSources(const SelfCheck& check) {
    std::vector<std::string> own = Lower(*check.job.plan, check.paths())->sources;
    for (const std::string& general : Lower(*check.job.plan, {})->sources) std::erase(own, general);
    return own;
  }

  // Gives the kernel of `source` another body, on the first GPU alone.
  static void Plant(const std::string& source, const char* body) {
    const std::string wrong =
        absl::StrCat("extern \"C\" __global__ void ", kKernelName, "(int) {", body, "}");
    fake::SetFaults({.gpu_count = 1, .planted = {source, wrong}});
  }

  const std::unique_ptr<Device> cpu_ = MakeCpuDevice(1);
  const std::vector<SelfCheck> checks_ = MakeSelfChecks().value();
};

TEST_F(SelfCheckTest, EachFastPathsCheckTakesItsKernelAndNoticesIfThatDoesNothing) {
  for (int index = 0; index < kFastPathCount; ++index) {
    const auto path = static_cast<FastPath>(index);
    const SelfCheck& check = CheckOf(path);
    const std::vector<std::string> sources = OwnSources(check);
    EXPECT_FALSE(sources.empty()) << NameOf(path);
    for (const std::string& source : sources) {
      Plant(source, "");
      const auto gpu = fake::OpenGpu(0, TuningToCheck(check.paths()));
      EXPECT_NE(check.Run(*gpu, *cpu_), absl::OkStatus()) << source;
    }
  }
}

TEST_F(SelfCheckTest, AKernelThatFailsIsSwitchedOffAndTheGeneralRouteServes) {
  const SelfCheck& check = CheckOf(FastPath::kFlashAttention);
  // One path is checked after the faulty one, to show that it stays on. The rest would take time.
  const Tuning tuning = {.switched_off =
                             FastPaths::All().Without({*check.path, FastPath::kTiledTranspose})};
  for (const auto& [body, cause] : {std::pair("", "and on the CPU"),
                                    {"nonsense", "compiling a kernel"},
                                    {"*(volatile int*)64 = 0;", "(700)"}}) {
    Plant(OwnSources(check).at(0), body);
    const CudaDevices found = OpenCheckedDevices(fake::FakeDriver(), *cpu_, tuning);
    EXPECT_THAT(found.warnings, ElementsAre(::testing::AllOf(
                                    HasSubstr("cuda:0 runs without its flash_attention kernel"),
                                    HasSubstr(cause))));
    ASSERT_EQ(found.devices.size(), 1) << body;
    EXPECT_EQ(check.Run(*found.devices.front(), *cpu_), absl::OkStatus()) << body;
  }
}

TEST_F(SelfCheckTest, GraphsThatFailAreSwitchedOff) {
  fake::SetFaults({.gpu_count = 1, .forgets_graph_patches = true});
  const CudaDevices found =
      OpenCheckedDevices(fake::FakeDriver(), *cpu_, {.switched_off = FastPaths::All()});
  EXPECT_THAT(found.warnings, ElementsAre(HasSubstr("cuda:0 runs without graphs")));
  ASSERT_EQ(found.devices.size(), 1);
  EXPECT_EQ(CheckGraphs(*found.devices.front(), *cpu_), absl::OkStatus());
}

TEST_F(SelfCheckTest, WarnsOfAFolderThatCannotKeepKernels) {
  fake::SetFaults({.gpu_count = 1});
  const CudaDevices found =
      OpenCheckedDevices(fake::FakeDriver(), *cpu_, {.switched_off = FastPaths::All()},
                         KernelFolder("/dev/null/kernels"));
  EXPECT_EQ(found.devices.size(), 1);
  EXPECT_THAT(found.warnings, ElementsAre(HasSubstr("cannot be kept in /dev/null/kernels")));
}

}  // namespace
}  // namespace halfpipe::cuda
