// A flight is one tile: upload what it reads, queue its steps and its downloads, and wait once. The
// bands of a stage overlap because several workers run them, each on a stream of its own. A flight
// of several stages runs as the tile of its first, and leaves nothing to do for the others' tiles.
#include "kernels/cuda/runner/gpu_runner.h"

#include <chrono>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel_wait.h"
#include "kernels/cuda/runner/flight.h"
#include "kernels/cuda/runner/input_copies.h"
#include "kernels/cuda/runner/joint_flight.h"

namespace halfpipe::cuda {
namespace {

// How long a job waits for a kernel, or for another job's upload, before it gives its worker back.
constexpr std::chrono::milliseconds kPatience(1);

class GpuRunner final : public Runner {
 public:
  GpuRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job)
      : gpu_(std::move(gpu)),
        device_(device),
        job_(job),
        plan_(*job.plan),
        lowered_(Lower(plan_, gpu_->fast_paths())),
        kernel_wait_(*gpu_, lowered_->sources),
        copies_(gpu_, device, job) {}

  absl::StatusOr<Readiness> GetReady() override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    HP_ASSIGN_OR_RETURN(const Readiness kernels, kernel_wait_.Await(kPatience));
    if (kernels == Readiness::kNotYet) return kernels;
    HP_ASSIGN_OR_RETURN(const Readiness inputs, copies_.Bring(kPatience));
    if (inputs == Readiness::kReady) HP_RETURN_IF_ERROR(LayOut());
    return inputs;
  }

  absl::StatusOr<Banding> BeginStage(int stage) override {
    if (ready_->HasSeveralBands(stage)) {
      HP_RETURN_IF_ERROR(gpu_->WithStream(
          [&](Stream& stream) { return ready_->memory.EnterStage(stage, stream); }));
    }
    return ready_->LayoutOf(stage).banding;
  }

  absl::Status BeginBand(const Band& /*band*/) override { return absl::OkStatus(); }

  int64_t TileCount(const Band& /*band*/, int /*pass*/) const override { return 1; }

  std::optional<Sharing> SharingOf(const Band& band, int /*pass*/) const override {
    return BeginsFlight(band) ? FlightOf(band).FirstSharing() : std::nullopt;
  }

  Flight FlightOf(const Band& band) const { return {*ready_, band}; }

  absl::Status RunTile(const Band& band, int /*pass*/, int64_t /*tile*/, int /*worker*/) override {
    if (!BeginsFlight(band)) return absl::OkStatus();
    // The launches of several bands come in no fixed order, and are large enough not to matter.
    // A profiled job waits after each kernel.
    const bool replays =
        gpu_->tuning().graphs && !ready_->HasSeveralBands(band.stage) && job_.profile == nullptr;
    Flight flight = FlightOf(band);
    HP_RETURN_IF_ERROR(gpu_->WithStream([&](Stream& stream) { return flight.Enqueue(stream); },
                                        replays ? &ready_->memory.graphs() : nullptr));
    return flight.IndexStatus();
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int /*worker*/) override {
    if (auto download = ready_->slots[band.slot].downloads.extract(buffer)) {
      return std::move(download.mapped());
    }
    const DType dtype = plan_.buffers[buffer].dtype;
    return DownloadTensor(*gpu_, ready_->memory.OriginOf(buffer, band) + first * SizeOf(dtype),
                          {dtype, {count}});
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    const TensorType type = output.buffer_type();
    const std::shared_ptr<GpuCopy>& copy = ready_->memory.kept(output.buffer);
    auto storage = std::make_shared<Storage>(&device_, copy, type.bytes());
    gpu_->copies().Add(storage, &device_, *copy);
    return TensorHandle(type, std::move(storage));
  }

 private:
  absl::Status LayOut() {
    const auto is_uploaded = [&](BufferId id) { return copies_.Find(id) == nullptr; };
    ready_ = std::make_unique<ReadyJob>(gpu_, job_, *lowered_,
                                        LayOutJob(job_, *lowered_, gpu_->tuning(), is_uploaded));
    for (BufferId id = 0; id < std::ssize(plan_.buffers); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.reads.empty()) continue;
      if (const GpuCopy* copy = copies_.Find(id)) {
        ready_->memory.SetAddress(id, copy->address());
      } else if (buffer.role == Buffer::Role::kLiteral) {
        ready_->uploads[id].host = plan_.literals[buffer.index];
      } else {
        HP_ASSIGN_OR_RETURN(ready_->uploads[id].host, job_.arguments[id].handle.Host());
      }
    }
    return absl::OkStatus();
  }

  bool BeginsFlight(const Band& band) const { return ready_->LayoutOf(band.stage).flight_end >= 0; }

  const std::shared_ptr<Gpu> gpu_;
  const Device& device_;
  const Job& job_;
  const Plan& plan_;
  const std::shared_ptr<const LoweredPlan> lowered_;
  KernelWait kernel_wait_;
  InputCopies copies_;
  std::unique_ptr<ReadyJob> ready_;
};

}  // namespace

std::unique_ptr<Runner> MakeRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job) {
  return std::make_unique<GpuRunner>(std::move(gpu), device, job);
}

std::unique_ptr<JointPass> JoinFlights(Gpu& gpu, std::span<const JobPass> members) {
  std::vector<Flight> flights;
  flights.reserve(members.size());
  for (const JobPass& member : members) {
    flights.push_back(static_cast<GpuRunner*>(member.runner)->FlightOf(member.band));
  }
  return MakeJointFlight(gpu, std::move(flights));
}

}  // namespace halfpipe::cuda
