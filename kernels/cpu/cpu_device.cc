#include "kernels/cpu/cpu_device.h"

#include <string>
#include <utility>
#include <vector>

#include "kernels/cpu/cpu_runner.h"
#include "kernels/cpu/estimate.h"
#include "kernels/cpu/lowering.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, cpu::Tuning tuning)
      : description_{"cpu", simd::InstructionSet(), threads}, tuning_(std::move(tuning)) {}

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
    cpu::EstimateSharing(job, *lowered, estimate);
    return estimate;
  }

  std::vector<std::string> Algorithms(const Plan& plan) const override {
    const std::shared_ptr<const cpu::LoweredPlan> lowered = Lowered(plan);
    std::vector<std::string> algorithms;
    algorithms.reserve(lowered->steps.size());
    for (const cpu::LoweredStep& step : lowered->steps)
      algorithms.push_back(step.kernel->algorithm());
    return algorithms;
  }

  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    return cpu::MakeRunner(job, Lowered(*job.plan), description_.parallelism);
  }

  std::unique_ptr<JointPass> Join(std::span<const JobPass> members) override {
    return cpu::JoinPasses(members, description_.parallelism);
  }

 private:
  // Null if the meter fails.
  std::shared_ptr<const cpu::LoweredPlan> Lowered(const Plan& plan, CompileMeter& meter) const {
    return plan.memo.GetOrMake<cpu::LoweredPlan>(this, [&] {
      const auto base = plan.base != nullptr ? Lowered(*plan.base, meter) : nullptr;
      absl::StatusOr<cpu::LoweredPlan> lowered =
          cpu::Lower(plan, base.get(), description_.parallelism, tuning_, meter);
      return lowered.ok() ? std::make_shared<const cpu::LoweredPlan>(*std::move(lowered)) : nullptr;
    });
  }

  std::shared_ptr<const cpu::LoweredPlan> Lowered(const Plan& plan) const {
    CompileMeter unguarded;
    return Lowered(plan, unguarded);
  }

  const Description description_;
  const cpu::Tuning tuning_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads, cpu::Tuning tuning) {
  return std::make_unique<CpuDevice>(threads, std::move(tuning));
}

}  // namespace halfpipe
