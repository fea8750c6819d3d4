// A flight is one tile: upload what it reads, queue its steps and its downloads, and wait once. The
// bands of a stage overlap because several workers run them, each on a stream of its own. A flight
// of several stages runs as the tile of its first, and leaves nothing to do for the others' tiles.
#include "kernels/cuda/runner/gpu_runner.h"

#include <chrono>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel_wait.h"
#include "kernels/cuda/runner/input_copies.h"
#include "kernels/cuda/runner/job_memory.h"
#include "kernels/runtime/errors.h"

namespace halfpipe::cuda {
namespace {

// How long a job waits for a kernel, or for another job's upload, before it gives its worker back.
constexpr std::chrono::milliseconds kPatience(1);

using Steps = std::span<const std::reference_wrapper<const Step>>;

// An input that is uploaded for this job alone. Its elements are copied in order, as bands need
// them.
struct Upload {
  Tensor host;
  Mutex mutex;
  int64_t done_bytes ABSL_GUARDED_BY(mutex) = 0;
};

// What belongs to the one band that is in a slot.
struct SlotState {
  kernel::Fault fault = {};
  // Streamed elements that a flight has downloaded, until Fetch() takes them.
  absl::flat_hash_map<BufferId, Tensor> downloads;
  std::vector<View> views;  // only kept for its capacity
};

class GpuRunner final : public Runner {
 public:
  GpuRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job)
      : gpu_(std::move(gpu)),
        device_(device),
        job_(job),
        plan_(*job.plan),
        lowered_(Lower(plan_, gpu_->fast_paths())),
        kernel_wait_(*gpu_, lowered_->sources),
        copies_(gpu_, device, job),
        slots_(gpu_->tuning().streams) {}

  absl::StatusOr<Readiness> GetReady() override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    HP_ASSIGN_OR_RETURN(const Readiness kernels, kernel_wait_.Await(kPatience));
    if (kernels == Readiness::kNotYet) return kernels;
    HP_ASSIGN_OR_RETURN(const Readiness inputs, copies_.Bring(kPatience));
    if (inputs == Readiness::kReady) HP_RETURN_IF_ERROR(LayOut());
    return inputs;
  }

  absl::StatusOr<Banding> BeginStage(int stage) override {
    if (HasSeveralBands(stage)) {
      HP_RETURN_IF_ERROR(
          gpu_->WithStream([&](Stream& stream) { return memory_->EnterStage(stage, stream); }));
    }
    return LayoutOf(stage).banding;
  }

  absl::Status BeginBand(const Band& /*band*/) override { return absl::OkStatus(); }

  int64_t TileCount(const Band& /*band*/, int /*pass*/) const override { return 1; }

  absl::Status RunTile(const Band& band, int /*pass*/, int64_t /*tile*/, int /*worker*/) override {
    if (LayoutOf(band.stage).flight_end < 0) return absl::OkStatus();
    // The launches of several bands come in no fixed order, and are large enough not to matter.
    const bool replays = gpu_->tuning().graphs && !HasSeveralBands(band.stage);
    HP_RETURN_IF_ERROR(gpu_->WithStream([&](Stream& stream) { return EnqueueFlight(band, stream); },
                                        replays ? &memory_->graphs() : nullptr));
    const kernel::Fault& fault = slots_[band.slot].fault;
    return fault.found != 0 ? IndexOutOfRange(fault.index, fault.limit) : absl::OkStatus();
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int /*worker*/) override {
    if (auto download = slots_[band.slot].downloads.extract(buffer)) {
      return std::move(download.mapped());
    }
    const DType dtype = plan_.buffers[buffer].dtype;
    return DownloadTensor(*gpu_, memory_->OriginOf(buffer, band) + first * SizeOf(dtype),
                          {dtype, {count}});
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    const TensorType type = output.buffer_type();
    const std::shared_ptr<GpuCopy>& copy = memory_->kept(output.buffer);
    auto storage = std::make_shared<Storage>(&device_, copy, type.bytes());
    gpu_->copies().Add(storage, &device_, *copy);
    return TensorHandle(type, std::move(storage));
  }

 private:
  absl::Status LayOut() {
    const auto is_uploaded = [&](BufferId id) { return copies_.Find(id) == nullptr; };
    memory_ = std::make_unique<JobMemory>(gpu_, job_,
                                          LayOutJob(job_, *lowered_, gpu_->tuning(), is_uploaded));
    for (BufferId id = 0; id < std::ssize(plan_.buffers); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.reads.empty()) continue;
      if (const GpuCopy* copy = copies_.Find(id)) {
        memory_->SetAddress(id, copy->address());
      } else if (buffer.role == Buffer::Role::kLiteral) {
        uploads_[id].host = plan_.literals[buffer.index];
      } else {
        HP_ASSIGN_OR_RETURN(uploads_[id].host, job_.arguments[id].handle.Host());
      }
    }
    return absl::OkStatus();
  }

  const StageLayout& LayoutOf(int stage) const { return memory_->layout().stages[stage]; }

  bool HasSeveralBands(int stage) const {
    return LayoutOf(stage).banding.rows < plan_.stages[stage].rows;
  }

  absl::Status EnqueueFlight(const Band& first, Stream& stream) {
    const int last = LayoutOf(first.stage).flight_end;
    const auto band_of = [&](int stage) {
      return stage == first.stage ? first : Band{stage, first.slot, 0, plan_.stages[stage].rows};
    };
    if (!HasSeveralBands(first.stage)) HP_RETURN_IF_ERROR(memory_->EnterStage(first.stage, stream));

    // Copies come before and after the launches, since one in between would split their graph.
    bool gathers = false;
    for (int stage = first.stage; stage <= last; ++stage) {
      HP_RETURN_IF_ERROR(EnqueueUploads(band_of(stage), stream));
      gathers |= lowered_->stages[stage].gathers;
    }
    const LaunchContext launch = {*gpu_, stream, gathers ? memory_->FaultOf(first.slot) : 0};
    if (gathers) HP_RETURN_IF_ERROR(stream.Clear(launch.fault, sizeof(kernel::Fault)));

    for (int stage = first.stage; stage <= last; ++stage) {
      if (stage > first.stage) HP_RETURN_IF_ERROR(memory_->EnterStage(stage, stream));
      HP_RETURN_IF_ERROR(EnqueueSteps(launch, band_of(stage)));
      // These cannot wait, as the next stage may reuse the slot.
      HP_RETURN_IF_ERROR(EnqueueDownloads(band_of(stage), stream));
    }
    if (!gathers) return absl::OkStatus();
    return stream.StartDownload(&slots_[first.slot].fault, launch.fault, sizeof(kernel::Fault));
  }

  absl::Status EnqueueUploads(const Band& band, Stream& stream) {
    for (const BufferId id : plan_.stages[band.stage].inputs) {
      if (memory_->layout().places[id].kind == Place::Kind::kNone) continue;
      const int64_t needed = plan_.ElementsRead(id, band.stage, band.begin, band.end) *
                             SizeOf(plan_.buffers[id].dtype);
      HP_RETURN_IF_ERROR(memory_->Allocate(id, stream));
      Upload& upload = uploads_.at(id);
      const MutexLock lock(upload.mutex);
      const int64_t done = upload.done_bytes;
      if (needed <= done) continue;
      HP_RETURN_IF_ERROR(stream.Upload(memory_->OriginOf(id, band) + done,
                                       upload.host.data() + done, needed - done));
      // Bands on other streams trust `done_bytes`, so the copy must finish before that advances.
      if (LayoutOf(band.stage).banding.slots > 1) HP_RETURN_IF_ERROR(stream.Wait());
      upload.done_bytes = needed;
    }
    return absl::OkStatus();
  }

  absl::Status EnqueueDownloads(const Band& band, Stream& stream) {
    const int64_t rows = plan_.stages[band.stage].rows;
    for (const BufferId id : LayoutOf(band.stage).streamed) {
      const Buffer& buffer = plan_.buffers[id];
      const bool by_bands = HasSeveralBands(band.stage);
      if (by_bands && !buffer.written_in_order) continue;
      const int64_t first = buffer.elements / rows * band.begin;
      const int64_t end = by_bands ? buffer.elements / rows * band.end : buffer.elements;
      Tensor& target = slots_[band.slot].downloads[id];
      HP_ASSIGN_OR_RETURN(target, Tensor::Allocate({buffer.dtype, {end - first}}));
      HP_RETURN_IF_ERROR(stream.StartDownload(
          target.mutable_data(), memory_->OriginOf(id, band) + first * SizeOf(buffer.dtype),
          target.bytes()));
    }
    return absl::OkStatus();
  }

  absl::Status EnqueueSteps(const LaunchContext& launch, const Band& band) {
    const Stage& stage = plan_.stages[band.stage];
    Steps rest = stage.steps;
    for (const auto& kernel : lowered_->stages[band.stage].queue) {
      const Steps steps = rest.first(kernel->step_count());
      rest = rest.subspan(steps.size());
      const Step& step = steps.front();
      if (!HasSeveralBands(band.stage)) {
        HP_RETURN_IF_ERROR(kernel->Enqueue(launch, step.shape, ViewsOf(steps, band, {})));
        continue;
      }
      const int64_t share = stage.RowsOf(step);
      for (const Box& box : BoxesOf(step, band.begin * share, band.end * share)) {
        HP_RETURN_IF_ERROR(kernel->Enqueue(launch, box.shape, ViewsOf(steps, band, box)));
      }
    }
    return absl::OkStatus();
  }

  // Valid until the next call for the band. A box of no axes stands for the whole index space.
  std::span<const View> ViewsOf(Steps steps, const Band& band, const Box& box) {
    std::vector<View>& views = slots_[band.slot].views;
    views.clear();
    for (const Step& step : steps) {
      for (const Access& access : step.accesses) {
        const bool is_iota = access.buffer == kNoBuffer;
        const int64_t bytes = is_iota ? 1 : SizeOf(plan_.buffers[access.buffer].dtype);
        const Word origin = is_iota ? 0 : memory_->OriginOf(access.buffer, band);
        views.push_back({origin + box.OffsetIn(access.layout) * bytes, bytes, access.layout.strides,
                         access.gathered});
      }
    }
    return views;
  }

  const std::shared_ptr<Gpu> gpu_;
  const Device& device_;
  const Job& job_;
  const Plan& plan_;
  const std::shared_ptr<const LoweredPlan> lowered_;
  KernelWait kernel_wait_;
  InputCopies copies_;
  std::vector<SlotState> slots_;
  // These two are made once the job is ready.
  std::unique_ptr<JobMemory> memory_;
  absl::node_hash_map<BufferId, Upload> uploads_;
};

}  // namespace

std::unique_ptr<Runner> MakeRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job) {
  return std::make_unique<GpuRunner>(std::move(gpu), device, job);
}

}  // namespace halfpipe::cuda
