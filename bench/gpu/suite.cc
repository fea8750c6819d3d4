// The device and kernel suites on each of the machine's GPUs, or with HALFPIPE_DEVICE=cpu on the
// CPU. HALFPIPE_KERNEL_CACHE names a folder through which processes share compiled kernels.
#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "bench/gpu/large_suite.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/gpu_device.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

// Each takes about a second to compile.
constexpr int kRandomPrograms = 25;
// A million inputs.
constexpr int kAccuracySeeds = 83;

std::unique_ptr<Device> OpenCpu(const Tuning& /*tuning*/ = {}) {
  return MakeCpuDevice(static_cast<int>(std::thread::hardware_concurrency()));
}

[[noreturn]] void Refuse(absl::string_view reason) {
  std::cerr << reason << "\n";
  std::exit(EXIT_FAILURE);
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool IsOnCpu() { return Variable("HALFPIPE_DEVICE") == "cpu"; }

// It skips the self-check, so that the suites show what is wrong with a kernel that fails it.
std::vector<KernelSuiteOptions> FindDevices() {
  if (IsOnCpu()) return {{"cpu", OpenCpu, kRandomPrograms, kAccuracySeeds}};
  const absl::StatusOr<Driver> driver = LoadSystemDriver();
  if (!driver.ok()) Refuse(driver.status().message());
  int count = 0;
  if (driver->cuDeviceGetCount(&count) != CUDA_SUCCESS) Refuse("the driver cannot count its GPUs");

  const auto compiler = std::make_shared<Compiler>(*driver, Tuning().kernel_cache_bytes,
                                                   KernelFolder(Variable("HALFPIPE_KERNEL_CACHE")));
  std::vector<KernelSuiteOptions> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    // This is never closed, and so keeps the context, which is slow to create.
    static auto* const kept = new std::vector<std::shared_ptr<Gpu>>;
    auto gpu = Gpu::Open(*driver, ordinal, compiler, {});
    if (!gpu.ok()) Refuse(gpu.status().message());
    kept->push_back(*std::move(gpu));
    const auto open = [driver, ordinal, compiler](const Tuning& tuning) {
      return OpenGpuDevice(*driver, ordinal, compiler, tuning).value();
    };
    devices.push_back({absl::StrCat("cuda", ordinal), open, kRandomPrograms, kAccuracySeeds,
                       kept->back()->fast_paths()});
  }
  return devices;
}

const std::vector<KernelSuiteOptions>& Devices() {
  static const auto* const devices = new std::vector(FindDevices());
  return *devices;
}

std::vector<DeviceUnderTest> DevicesUnderTest() {
  std::vector<DeviceUnderTest> devices;
  for (const KernelSuiteOptions& device : Devices()) {
    devices.push_back({device.name, [&device] { return device.open({}); }, kRandomPrograms,
                       /*rounds_attention_weights=*/device.name != "cpu"});
  }
  return devices;
}

TEST(StartUpTest, EveryKernelPassesItsSelfCheck) {
  if (IsOnCpu()) GTEST_SKIP() << "there is no GPU to check";
  const CudaDevices found = FindCudaDevices(*OpenCpu(), Variable("HALFPIPE_KERNEL_CACHE"), {});
  EXPECT_EQ(found.problems, std::vector<std::string>());
  EXPECT_EQ(found.warnings, std::vector<std::string>());
}

TEST_P(LargeSuite, ManyBandsAndChunksMatchOneCpuThread) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF16, {9000, 256}}, 1)},
                               {"w", RandomIntegers({kF16, {2056, 256}}, 2)},
                               {"corpus", RandomIntegers({kF16, {300'000, 64}}, 3)}};
  const auto device = GetParam().open({});
  for (const char* program :
       {"x @ w.T", "relu(x @ w.T + w[:, 0]) * 2", "corpus * corpus[0] + 1", "sum(i32(corpus))",
        "scores, ids = topk(f32(x[:70, :64] @ corpus.T), 10)"}) {
    const NamedTensors want = RunProgram(*MakeCpuDevice(1), program, inputs).value();
    for (const Delivery delivery : {Delivery::kStream, Delivery::kKeep}) {
      const absl::StatusOr<NamedTensors> got = RunProgram(*device, program, inputs, delivery);
      ASSERT_EQ(got.status(), absl::OkStatus()) << program;
      for (const auto& [name, tensor] : want) {
        EXPECT_EQ(FirstDifference(got->at(name), tensor), "") << program;
      }
    }
  }
}

TEST_P(LargeSuite, ACohortWithLargeWeightsMatchesOneCpuThread) {
  const Residents weights = {{"w", TensorHandle(RandomIntegers({kF16, {4104, 1024}}, 1))},
                             {"corpus", TensorHandle(RandomIntegers({kF16, {600'000, 64}}, 2))}};
  const auto device = GetParam().open({});
  for (const char* program : {"f32(sign(x @ w.T) @ w) + x", "f32(w @ x.T)",
                              "scores, ids = topk(f32(x[:, :64] @ corpus.T), 10)"}) {
    // The stacks have 8 and 64 rows, and so take different kernels.
    for (const int64_t step : {0, 2}) {
      std::vector<Job> jobs;
      for (int64_t i = 0; i < 8; ++i) {
        const Tensor x = RandomIntegers({kF16, {1 + step * i, 1024}}, 3 + i);
        jobs.push_back(JobFor(program, {{"x", x}}, weights));
      }
      // The last round replays graphs.
      RunAsCohort(*device, jobs);
      RunAsCohort(*device, jobs);
      const std::vector<Outputs> got = RunAsCohort(*device, jobs);
      for (size_t member = 0; member < jobs.size(); ++member) {
        ASSERT_EQ(got[member].status(), absl::OkStatus()) << program;
        const std::vector<Tensor> want = RunToEnd(*MakeCpuDevice(1), jobs[member]).value();
        for (size_t i = 0; i < want.size(); ++i) {
          EXPECT_EQ(FirstDifference((*got[member])[i], want[i]), "") << program;
        }
      }
    }
  }
}

TEST_P(LargeSuite, ATensorMayHaveMoreThan2To31Elements) {
  const auto device = GetParam().open({});
  const auto x = RunAndKeep(*device, JobFor("arange(2 ** 31 + 16) > 2 ** 31 + 4", {})).value();
  const auto count = RunAndKeep(*device, JobFor("sum(x)", {}, {{"x", x}})).value();
  EXPECT_EQ(count.Host().value().ValueAt(0), 11);
}

const ::testing::PrintToStringParamName kByName;
INSTANTIATE_TEST_SUITE_P(On, DeviceSuite, ::testing::ValuesIn(DevicesUnderTest()), kByName);
INSTANTIATE_TEST_SUITE_P(On, KernelSuite, ::testing::ValuesIn(Devices()), kByName);
INSTANTIATE_TEST_SUITE_P(On, LargeSuite, ::testing::ValuesIn(Devices()), kByName);

}  // namespace
}  // namespace halfpipe::cuda
