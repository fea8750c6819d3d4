#include "kernels/cpu/cpu_device.h"

#include "kernels/cpu/cpu_runner.h"
#include "kernels/cpu/lowering.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : description_{"cpu", simd::InstructionSet(), threads} {}

  const Description& description() const override { return description_; }

  absl::Status Lower(const Plan& plan, CompileMeter& meter) const override {
    Lowered(plan, meter);
    return meter.status();
  }

  Estimate EstimateJob(const Job& job) const override {
    const std::shared_ptr<const cpu::LoweredPlan> lowered = Lowered(*job.plan);
    Estimate estimate{lowered->seconds, cpu::PeakBytes(job, *lowered)};
    bool downloads = false;
    for (const Job::Argument& argument : job.arguments) {
      if (!argument.handle || argument.handle.storage()->on_host()) continue;
      downloads = true;
      estimate.seconds += static_cast<double>(argument.handle.storage()->capacity_bytes()) /
                          kDownloadBytesPerSecond;
    }
    if (!downloads) estimate.one_thread_seconds = lowered->one_thread_seconds;
    return estimate;
  }

  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    return cpu::MakeRunner(job, Lowered(*job.plan), description_.parallelism);
  }

 private:
  // Null if the meter fails.
  std::shared_ptr<const cpu::LoweredPlan> Lowered(const Plan& plan, CompileMeter& meter) const {
    return plan.memo.GetOrMake<cpu::LoweredPlan>(this, [&] {
      absl::StatusOr<cpu::LoweredPlan> lowered = cpu::Lower(plan, description_.parallelism, meter);
      return lowered.ok() ? std::make_shared<const cpu::LoweredPlan>(*std::move(lowered)) : nullptr;
    });
  }

  std::shared_ptr<const cpu::LoweredPlan> Lowered(const Plan& plan) const {
    CompileMeter unguarded;
    return Lowered(plan, unguarded);
  }

  const Description description_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace halfpipe
