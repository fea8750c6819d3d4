#include "kernels/cuda/estimate.h"

#include <algorithm>
#include <optional>

#include "kernels/cuda/lowering.h"
#include "kernels/cuda/runner/job_layout.h"
#include "kernels/cuda/runner/shared_weight.h"

namespace halfpipe::cuda {
namespace {

// Round figures from data sheets. They only have to rank devices.
constexpr double kJobSeconds = 20e-6;
constexpr double kFlightSeconds = 20e-6;
constexpr double kStepSeconds = 3e-6;
constexpr double kTransferSeconds = 8e-6;
// Fitted to NVRTC 13 on one server core.
constexpr double kCompileSeconds = 0.1;
constexpr double kCompileSecondsPerByte = 2e-4;
// Bound by one core's copy into pinned memory, which is slower than the bus.
constexpr double kTransferBytesPerSecond = 8e9;
constexpr double kShareOfPeak = 0.7;
// For a job that the GPU's memory cannot hold.
constexpr double kNeverSeconds = 1e9;

double TransferSeconds(int64_t bytes) {
  return kTransferSeconds + static_cast<double>(bytes) / kTransferBytesPerSecond;
}

double MemorySeconds(const Properties& gpu, double bytes) {
  return bytes / std::max(gpu.memory_bytes_per_second, 1e11) / kShareOfPeak;
}

double KernelSeconds(const Properties& gpu, const Plan& plan, const Work& work) {
  const bool has_wide_tensor_cores = gpu.architecture >= 90 && gpu.architecture < 110;
  // Some drivers report no clocks.
  const double cycles = std::max(gpu.cycles_per_second, 1e9) * gpu.multiprocessors;
  const double arithmetic =
      work.tensor_core_flops / (cycles * (has_wide_tensor_cores ? 4096 : 1024)) +
      work.other_flops / (cycles * 128);
  return kStepSeconds * plan.kernel_count() +
         std::max(arithmetic / kShareOfPeak, MemorySeconds(gpu, work.memory_bytes));
}

// In a cohort, all that the jobs do besides reading weights happens in turn, and alone it overlaps
// on several streams. So even a pair gains only if the weights take half of `busy_seconds`. That
// also keeps out a job that would hold up the others with a compile or a long upload.
void EstimateSharing(const Properties& gpu, const Job& job, double busy_seconds,
                     Device::Estimate& estimate) {
  std::optional<SharedWeight> largest;
  int64_t most_rows = 0;
  double elements = 0;
  double bytes = 0;
  for (const Stage& stage : job.plan->stages) {
    for (const Step& step : stage.steps) {
      const std::optional<SharedWeight> shared = SharedWeightOf(job, step);
      if (!shared) continue;
      const Lines& weight = shared->read.weight;
      bytes += static_cast<double>(weight.elements() * SizeOf(weight.dtype));
      elements += static_cast<double>(weight.elements());
      most_rows = std::max(most_rows, shared->read.rows);
      if (!largest || weight.elements() > largest->read.weight.elements()) largest = shared;
    }
  }
  // Smaller weights stay in L2 from one call to the next.
  if (!largest || bytes < gpu.l2_bytes || 2 * MemorySeconds(gpu, bytes) < busy_seconds) return;
  estimate.shared_weight = largest->storage;
  estimate.shared_elements = elements;
  estimate.shared_rows = most_rows;
}

class Estimator {
 public:
  Estimator(const Gpu& gpu, const Device& device, const Job& job)
      : gpu_(gpu), device_(device), job_(job), plan_(*job.plan) {}

  Device::Estimate Run() {
    const auto lowered = Lower(plan_, gpu_.fast_paths());
    for (const std::string& source : lowered->sources) {
      if (gpu_.HasCompiled(source)) continue;
      compile_seconds_ +=
          kCompileSeconds + kCompileSecondsPerByte * static_cast<double>(source.size());
    }
    for (BufferId id = 0; id < std::ssize(plan_.buffers); ++id) {
      if (!plan_.buffers[id].reads.empty()) AddInput(id);
    }
    const JobLayout layout =
        LayOutJob(job_, *lowered, gpu_.tuning(), [&](BufferId id) { return !IsResident(id); });
    int max_workers = 1;
    for (const StageLayout& stage : layout.stages) {
      AddDownloads(stage);
      max_workers = std::max(max_workers, stage.banding.slots);
    }
    const double busy_seconds =
        KernelSeconds(gpu_.properties(), plan_, lowered->work) + transfer_seconds_;
    const double seconds = kJobSeconds + kFlightSeconds * static_cast<double>(layout.flights) +
                           busy_seconds +
                           compile_seconds_ / static_cast<double>(1 + *lowered->times_passed_over);
    const bool fits = resident_bytes_ + layout.peak_bytes <= gpu_.properties().memory_limit_bytes;
    Device::Estimate estimate = {.seconds = fits ? seconds : kNeverSeconds,
                                 .host_bytes = host_bytes_,
                                 .max_workers = max_workers};
    EstimateSharing(gpu_.properties(), job_, busy_seconds + compile_seconds_, estimate);
    return estimate;
  }

 private:
  const Job::Argument* ArgumentOf(BufferId id) const {
    return plan_.buffers[id].role == Buffer::Role::kBinding ? &job_.arguments[id] : nullptr;
  }

  bool IsResident(BufferId id) const {
    return ArgumentOf(id) != nullptr && ArgumentOf(id)->resident;
  }

  void AddInput(BufferId id) {
    const Job::Argument* argument = ArgumentOf(id);
    const Storage* storage = argument == nullptr ? nullptr : argument->handle.storage().get();
    const bool stays = storage != nullptr && argument->resident;
    if (IsResident(id)) resident_bytes_ += plan_.buffers[id].bytes();
    const int64_t bytes = plan_.buffers[id].bytes() -
                          (storage == nullptr ? 0 : storage->ReplicaOn(&device_).current_bytes);
    if (bytes <= 0) return;
    const int64_t jobs = 1 + (stays ? gpu_.copies().Misses(argument->handle.storage()) : 0);
    transfer_seconds_ += TransferSeconds(bytes) / static_cast<double>(jobs);
    if (storage != nullptr && !storage->on_host()) transfer_seconds_ += TransferSeconds(bytes);
  }

  void AddDownloads(const StageLayout& stage) {
    int64_t by_bands = 0;
    for (const BufferId id : stage.streamed) {
      const Buffer& buffer = plan_.buffers[id];
      transfer_seconds_ += TransferSeconds(buffer.bytes());
      (buffer.written_in_order ? by_bands : host_bytes_) += buffer.bytes();
    }
    host_bytes_ += std::min(by_bands, stage.streamed_bytes * stage.banding.unsent_bands());
  }

  const Gpu& gpu_;
  const Device& device_;
  const Job& job_;
  const Plan& plan_;
  double compile_seconds_ = 0;
  double transfer_seconds_ = 0;
  int64_t host_bytes_ = 0;
  int64_t resident_bytes_ = 0;
};

}  // namespace

Device::Estimate EstimateOnGpu(const Gpu& gpu, const Device& device, const Job& job) {
  return Estimator(gpu, device, job).Run();
}

void NotePassedOver(Gpu& gpu, const Device& device, const Job& job) {
  ++*Lower(*job.plan, gpu.fast_paths())->times_passed_over;
  for (BufferId id = 0; id < std::ssize(job.arguments); ++id) {
    const Job::Argument& argument = job.arguments[id];
    if (!argument.resident || !argument.handle || job.plan->buffers[id].reads.empty()) continue;
    const std::shared_ptr<Storage>& storage = argument.handle.storage();
    if (storage->ReplicaOn(&device).current_bytes < job.plan->buffers[id].bytes()) {
      gpu.copies().CountMiss(storage);
    }
  }
}

}  // namespace halfpipe::cuda
