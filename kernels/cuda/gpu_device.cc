#include "kernels/cuda/gpu_device.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/estimate.h"
#include "kernels/cuda/gpu_runner.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/self_check.h"

namespace halfpipe {
namespace cuda {
namespace {

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(std::shared_ptr<Gpu> gpu)
      : gpu_(std::move(gpu)),
        description_{gpu_->properties().name, gpu_->properties().model, gpu_->tuning().streams} {}

  const Description& description() const override { return description_; }

  Memory memory() const override {
    return {gpu_->properties().memory_limit_bytes, gpu_->context().used_bytes()};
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

CudaDevices OpenCheckedDevices(const Driver& driver, Device& cpu, const Tuning& tuning) {
  const absl::StatusOr<int> count = CountGpus(driver);
  if (!count.ok()) return {.problems = {std::string(count.status().message())}};
  const auto compiler = std::make_shared<Compiler>(driver, tuning.kernel_cache_bytes);
  CudaDevices found;
  for (int ordinal = 0; ordinal < *count; ++ordinal) {
    auto device = OpenGpuDevice(driver, ordinal, compiler, tuning);
    const absl::Status status = device.ok()
                                    ? Explained("its self-check failed", SelfCheck(**device, cpu))
                                    : device.status();
    if (status.ok()) {
      found.devices.push_back(*std::move(device));
    } else {
      found.problems.push_back(absl::StrCat("cuda:", ordinal, " is left out: ", status.message()));
    }
  }
  return found;
}

}  // namespace cuda

CudaDevices FindCudaDevices(Device& cpu) {
  const absl::StatusOr<cuda::Driver> driver = cuda::LoadSystemDriver();
  if (!driver.ok()) return {.problems = {std::string(driver.status().message())}};
  return cuda::OpenCheckedDevices(*driver, cpu);
}

}  // namespace halfpipe
