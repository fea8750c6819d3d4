#include "kernels/cuda/gpu_device.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/estimate.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/runner/gpu_runner.h"
#include "kernels/cuda/self_check.h"

namespace halfpipe {
namespace cuda {
namespace {

// Each takes over 100 MB while it compiles, and few plans have more kernels.
constexpr int kMostCompileThreads = 16;

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(std::shared_ptr<Gpu> gpu)
      : gpu_(std::move(gpu)),
        description_{gpu_->properties().name, gpu_->properties().model, gpu_->tuning().streams} {}

  const Description& description() const override { return description_; }

  Memory memory() const override {
    return {gpu_->properties().memory_limit_bytes, gpu_->used_bytes()};
  }

  absl::Status health() const override { return gpu_->context().health(); }

  absl::Status Lower(const Plan& plan, CompileMeter& meter) const override {
    cuda::Lower(plan, gpu_->fast_paths(), meter);
    return meter.status();
  }

  Estimate EstimateJob(const Job& job) const override { return EstimateOnGpu(*gpu_, *this, job); }

  void NotePassedOver(const Job& job) override { cuda::NotePassedOver(*gpu_, *this, job); }

  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    return MakeRunner(gpu_, *this, job);
  }

  std::unique_ptr<JointPass> Join(std::span<const JobPass> members) override {
    return JoinFlights(*gpu_, members);
  }

 private:
  const std::shared_ptr<Gpu> gpu_;
  const Description description_;
};

absl::StatusOr<int> CountGpus(const Driver& driver) {
  HP_RETURN_IF_ERROR(ToStatus(driver, driver.cuInit(0), "starting the NVIDIA driver"));
  int version = 0;
  HP_RETURN_IF_ERROR(ToStatus(driver, driver.cuDriverGetVersion(&version), "asking the driver"));
  if (version / 1000 < CUDA_VERSION / 1000) {
    return absl::FailedPreconditionError(absl::StrCat("the NVIDIA driver is for CUDA ",
                                                      version / 1000, ", and this server needs ",
                                                      CUDA_VERSION / 1000));
  }
  int count = 0;
  HP_RETURN_IF_ERROR(ToStatus(driver, driver.cuDeviceGetCount(&count), "counting GPUs"));
  if (count == 0) return absl::NotFoundError("the NVIDIA driver sees no GPU");
  return count;
}

absl::Status Explained(absl::string_view meaning, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(meaning, ": ", status.message())};
}

// Runs the self-checks on one GPU.
class GpuChecker {
 public:
  GpuChecker(const Driver& driver, int ordinal, std::shared_ptr<Compiler> compiler,
             const Tuning& tuning)
      : driver_(driver), ordinal_(ordinal), compiler_(std::move(compiler)), tuning_(tuning) {}

  // Fails if a general route does. Adds a warning for whatever it switches off.
  absl::StatusOr<std::unique_ptr<Device>> OpenChecked(Device& cpu,
                                                      std::vector<std::string>& warnings) {
    HP_ASSIGN_OR_RETURN(const std::vector<SelfCheck> checks, MakeSelfChecks());
    // It also keeps the context alive, which is slow to create.
    HP_ASSIGN_OR_RETURN(std::shared_ptr<Gpu> general, OpenWithOnly({}));
    const FastPaths paths =
        FastPaths::Of(general->properties().architecture).Without(tuning_.switched_off);
    CompileSideBySide(checks, paths, *general);

    Tuning tuning = tuning_;
    for (const SelfCheck& check : checks) {
      if (!check.path) {
        GpuDevice device(general);
        HP_RETURN_IF_ERROR(Explained("its self-check failed", check.Run(device, cpu)));
        continue;
      }
      const absl::Status status = paths.Has(*check.path) ? RunAlone(check, cpu) : absl::OkStatus();
      if (status.ok()) continue;
      tuning.switched_off = tuning.switched_off.With({*check.path});
      warnings.push_back(absl::StrCat("cuda:", ordinal_, " runs without its ", NameOf(*check.path),
                                      " kernel, whose self-check failed: ", status.message()));
      if (absl::IsUnavailable(status)) {
        // The kernel left the context unusable. Releasing its last user destroys it, but the
        // driver need not grant this process another, and then the GPU is left out.
        general = nullptr;
        HP_ASSIGN_OR_RETURN(general, OpenWithOnly({}));
      }
    }
    GpuDevice device(general);
    if (const absl::Status status = CheckGraphs(device, cpu); !status.ok()) {
      tuning.graphs = false;
      warnings.push_back(absl::StrCat(
          "cuda:", ordinal_, " runs without graphs, whose self-check failed: ", status.message()));
    }
    return OpenGpuDevice(driver_, ordinal_, compiler_, tuning);
  }

 private:
  absl::StatusOr<std::shared_ptr<Gpu>> OpenWithOnly(FastPaths paths) const {
    return Gpu::Open(driver_, ordinal_, compiler_, TuningToCheck(paths, tuning_));
  }

  absl::Status RunAlone(const SelfCheck& check, Device& cpu) const {
    HP_ASSIGN_OR_RETURN(std::shared_ptr<Gpu> gpu, OpenWithOnly(check.paths()));
    GpuDevice device(std::move(gpu));
    return check.Run(device, cpu);
  }

  // A kernel that does not compile is left for its own check to report.
  static void CompileSideBySide(std::span<const SelfCheck> checks, FastPaths paths, Gpu& gpu) {
    std::vector<std::shared_ptr<const KernelLoader::Request>> requests;
    for (const SelfCheck& check : checks) {
      if (check.path && !paths.Has(*check.path)) continue;
      const auto lowered = Lower(*check.job.plan, check.paths());
      for (const std::string& source : lowered->sources) {
        if (auto request = gpu.StartLoading(source)) requests.push_back(std::move(request));
      }
    }
    for (const auto& request : requests) request->done.wait();
  }

  const Driver& driver_;
  const int ordinal_;
  const std::shared_ptr<Compiler> compiler_;
  const Tuning tuning_;
};

}  // namespace

absl::StatusOr<Driver> LoadSystemDriver() {
  Driver driver;
  HP_RETURN_IF_ERROR(Explained("there is no usable NVIDIA driver", LoadCuda(driver)));
  HP_RETURN_IF_ERROR(CountGpus(driver).status());
  HP_RETURN_IF_ERROR(Explained("there is a GPU, but NVRTC does not load", LoadNvrtc(driver)));
  HP_RETURN_IF_ERROR(Explained("there is a GPU, but cuBLASLt does not load", LoadCublas(driver)));
  return driver;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpuDevice(const Driver& driver, int ordinal,
                                                      std::shared_ptr<Compiler> compiler,
                                                      const Tuning& tuning) {
  HP_ASSIGN_OR_RETURN(auto gpu, Gpu::Open(driver, ordinal, std::move(compiler), tuning));
  return std::make_unique<GpuDevice>(std::move(gpu));
}

CudaDevices OpenCheckedDevices(const Driver& driver, Device& cpu, const Tuning& tuning,
                               const KernelFolder& folder) {
  const absl::StatusOr<int> count = CountGpus(driver);
  if (!count.ok()) return {.problems = {std::string(count.status().message())}};
  const auto compiler = std::make_shared<Compiler>(driver, tuning.kernel_cache_bytes, folder);
  CudaDevices found;
  if (const absl::Status status = folder.MakeWritable(); !status.ok()) {
    found.warnings.emplace_back(status.message());
  }
  for (int ordinal = 0; ordinal < *count; ++ordinal) {
    auto device = GpuChecker(driver, ordinal, compiler, tuning).OpenChecked(cpu, found.warnings);
    if (device.ok()) {
      found.devices.push_back(*std::move(device));
    } else {
      found.problems.push_back(
          absl::StrCat("cuda:", ordinal, " is left out: ", device.status().message()));
    }
  }
  return found;
}

}  // namespace cuda

CudaDevices FindCudaDevices(Device& cpu, const std::string& kernel_folder, cuda::Tuning tuning) {
  const absl::StatusOr<cuda::Driver> driver = cuda::LoadSystemDriver();
  if (!driver.ok()) return {.problems = {std::string(driver.status().message())}};
  tuning.compile_threads =
      std::clamp(cpu.description().parallelism, tuning.compile_threads, cuda::kMostCompileThreads);
  return cuda::OpenCheckedDevices(*driver, cpu, tuning, cuda::KernelFolder(kernel_folder));
}

}  // namespace halfpipe
