// A band is one tile: upload what it reads, queue its steps, wait. Bands overlap because several
// workers run them, each on a stream of its own.
#include "kernels/cuda/gpu_runner.h"

#include <chrono>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel_wait.h"
#include "kernels/cuda/stage_layout.h"
#include "kernels/runtime/errors.h"

namespace halfpipe::cuda {
namespace {

// How long a job waits for a kernel, or for another job's upload, before it gives its worker back.
constexpr std::chrono::milliseconds kPatience(1);

// An input that is uploaded for this job alone. Its elements are copied in order, as bands need
// them.
struct Upload {
  Tensor host;
  Mutex mutex;
  int64_t done_bytes ABSL_GUARDED_BY(mutex) = 0;

  bool is_done() {
    const MutexLock lock(mutex);
    return done_bytes == host.bytes();
  }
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
        whole_(plan_.buffers.size()),
        lagging_(job.arguments.size()),
        uploads_(plan_.buffers.size()) {}

  absl::StatusOr<Readiness> GetReady() override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    HP_ASSIGN_OR_RETURN(const Readiness kernels, kernel_wait_.Await(kPatience));
    if (kernels == Readiness::kNotYet) return kernels;
    return BringInputs();
  }

  absl::StatusOr<Banding> BeginStage(int stage) override {
    slots_ = {};
    if (stage > 0) {
      for (const BufferId id : plan_.stages[stage - 1].released) whole_[id] = nullptr;
    }
    for (const BufferId id : plan_.stages[stage].allocated) {
      if (job_.HoldsWhole(id)) HP_RETURN_IF_ERROR(AllocateWhole(id));
    }
    const auto must_upload = [&](BufferId id) {
      return uploads_[id] != nullptr && !uploads_[id]->is_done();
    };
    layout_ = LayOutStage(job_, stage, lowered_->stages[stage], gpu_->tuning(), must_upload);
    HP_ASSIGN_OR_RETURN(slots_,
                        gpu_->context().Allocate(layout_.slot.bytes() * layout_.banding.slots));
    return layout_.banding;
  }

  absl::Status BeginBand(const Band& /*band*/) override { return absl::OkStatus(); }

  int64_t TileCount(const Band& /*band*/, int /*pass*/) const override { return 1; }

  absl::Status RunTile(const Band& band, int /*pass*/, int64_t /*tile*/, int /*worker*/) override {
    return gpu_->WithStream([&](Stream& stream) -> absl::Status {
      for (const BufferId id : plan_.stages[band.stage].inputs) {
        if (uploads_[id] != nullptr) HP_RETURN_IF_ERROR(UploadFor(band, id, stream));
      }
      if (!lowered_->stages[band.stage].gathers) return EnqueueBand({*gpu_, stream}, band);

      kernel::Fault fault = {};
      HP_ASSIGN_OR_RETURN(const DeviceMemory record, stream.Scratch(sizeof fault));
      HP_RETURN_IF_ERROR(stream.Clear(record));
      HP_RETURN_IF_ERROR(EnqueueBand({*gpu_, stream, record.address()}, band));
      HP_RETURN_IF_ERROR(stream.Download(&fault, record.address(), sizeof fault));
      return fault.found != 0 ? IndexOutOfRange(fault.index, fault.limit) : absl::OkStatus();
    });
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int /*worker*/) override {
    const DType dtype = plan_.buffers[buffer].dtype;
    return DownloadTensor(*gpu_, OriginOf(buffer, band) + first * SizeOf(dtype), {dtype, {count}});
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    HP_RETURN_IF_ERROR(gpu_->context().health());
    const TensorType type = output.buffer_type();
    auto storage = std::make_shared<Storage>(&device_, whole_[output.buffer], type.bytes());
    gpu_->copies().Touch(storage, &device_);
    return TensorHandle(type, std::move(storage));
  }

 private:
  absl::Status AllocateWhole(BufferId id) {
    HP_ASSIGN_OR_RETURN(DeviceMemory memory, gpu_->context().Allocate(plan_.buffers[id].bytes()));
    whole_[id] = std::make_shared<GpuCopy>(gpu_, std::move(memory));
    return absl::OkStatus();
  }

  absl::StatusOr<Readiness> BringInputs() {
    // First take a reference to each copy that exists, so that none is evicted to make room for
    // another input of this job.
    for (BufferId id = 0; id < std::ssize(job_.arguments); ++id) {
      if (whole_[id] == nullptr) HoldCopy(id);
    }
    for (const Stage& stage : plan_.stages) {
      for (const BufferId id : stage.inputs) {
        if (whole_[id] != nullptr) continue;
        if (!StaysOnGpu(id)) {
          HP_RETURN_IF_ERROR(PrepareUpload(id));
          continue;
        }
        Storage& storage = *job_.arguments[id].handle.storage();
        if (!gpu_->copies().BeginUpload(storage, kPatience)) return Readiness::kNotYet;
        const absl::Cleanup end = [&] { gpu_->copies().EndUpload(storage); };
        if (!HoldCopy(id)) HP_RETURN_IF_ERROR(CatchUp(id));
      }
    }
    lagging_.clear();
    return Readiness::kReady;
  }

  // Whether an input's copy is kept for later jobs. Kernels read that copy as it is stored.
  bool StaysOnGpu(BufferId id) const {
    if (plan_.buffers[id].role != Buffer::Role::kBinding) return false;
    const Job::Argument& argument = job_.arguments[id];
    switch (argument.handle.storage()->layout()) {
      case StorageLayout::kRowMajor:
        return argument.resident && !argument.arriving;
    }
    HP_UNREACHABLE();
  }

  // Takes a reference to the argument's copy on this GPU. Returns whether that has all its rows.
  bool HoldCopy(BufferId id) {
    const std::shared_ptr<Storage>& storage = job_.arguments[id].handle.storage();
    const Storage::Replica replica = storage->ReplicaOn(&device_);
    lagging_[id] = std::static_pointer_cast<GpuCopy>(replica.copy);
    if (replica.copy == nullptr || replica.current_bytes < plan_.buffers[id].bytes()) return false;
    whole_[id] = std::move(lagging_[id]);
    gpu_->copies().Touch(storage, &device_);
    return true;
  }

  // Makes room for an input of this job alone.
  absl::Status PrepareUpload(BufferId id) {
    const Buffer& buffer = plan_.buffers[id];
    auto upload = std::make_unique<Upload>();
    if (buffer.role == Buffer::Role::kLiteral) {
      upload->host = plan_.literals[buffer.index];
    } else {
      HP_ASSIGN_OR_RETURN(upload->host, job_.arguments[id].handle.Host());
    }
    uploads_[id] = std::move(upload);
    return AllocateWhole(id);
  }

  // Uploads the rows that the argument's copy lacks. It reads no further than the argument's end,
  // where an append may be writing.
  absl::Status CatchUp(BufferId id) {
    const std::shared_ptr<Storage>& storage = job_.arguments[id].handle.storage();
    const int64_t bytes = plan_.buffers[id].bytes();
    HP_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> host, storage->HostBytes());
    lagging_[id] = nullptr;
    Storage::Replica old = storage->ReplicaOn(&device_);
    HP_ASSIGN_OR_RETURN(const std::shared_ptr<GpuCopy> copy, CopyWithRoom(*storage, bytes, old));
    const int64_t kept = old.current_bytes;
    HP_RETURN_IF_ERROR(gpu_->WithStream([&](Stream& stream) {
      if (kept > 0 && copy != old.copy) {
        const Word source = static_cast<const GpuCopy&>(*old.copy).address();
        HP_RETURN_IF_ERROR(stream.Copy(copy->address(), source, kept));
      }
      return stream.Upload(copy->address() + kept, host.get() + kept, bytes - kept);
    }));
    whole_[id] = copy;
    storage->SetReplica(&device_, {copy, bytes});
    gpu_->copies().Touch(storage, &device_);
    return absl::OkStatus();
  }

  // The copy in `old` if it can hold `bytes`, or else a new one. If the two do not fit together,
  // this gives up `old`.
  absl::StatusOr<std::shared_ptr<GpuCopy>> CopyWithRoom(Storage& storage, int64_t bytes,
                                                        Storage::Replica& old) {
    const auto allocate = [&](int64_t size) -> absl::StatusOr<std::shared_ptr<GpuCopy>> {
      HP_ASSIGN_OR_RETURN(DeviceMemory memory, gpu_->context().Allocate(size));
      return std::make_shared<GpuCopy>(gpu_, std::move(memory));
    };
    if (old.copy == nullptr) return allocate(bytes);
    if (static_cast<const GpuCopy&>(*old.copy).bytes() >= bytes) {
      return std::static_pointer_cast<GpuCopy>(old.copy);
    }
    // A tensor that has grown will grow again. Spare room keeps the copying in proportion.
    const int64_t roomy_bytes = bytes + bytes / 4;
    auto copy = allocate(roomy_bytes);
    if (!absl::IsResourceExhausted(copy.status())) return copy;
    old = {};
    storage.DropCopy(&device_);
    copy = allocate(roomy_bytes);
    return absl::IsResourceExhausted(copy.status()) ? allocate(bytes) : copy;
  }

  absl::Status UploadFor(const Band& band, BufferId id, Stream& stream) {
    const Buffer& buffer = plan_.buffers[id];
    const int64_t needed =
        plan_.ElementsRead(id, band.stage, band.begin, band.end) * SizeOf(buffer.dtype);
    Upload& upload = *uploads_[id];
    const MutexLock lock(upload.mutex);
    const int64_t done = upload.done_bytes;
    if (needed <= done) return absl::OkStatus();
    HP_RETURN_IF_ERROR(
        stream.Upload(whole_[id]->address() + done, upload.host.data() + done, needed - done));
    // Bands on other streams trust `done_bytes`, so the copy must finish before that advances.
    if (layout_.banding.slots > 1) HP_RETURN_IF_ERROR(stream.Wait());
    upload.done_bytes = needed;
    return absl::OkStatus();
  }

  // The address of the buffer's element 0. For a band-local buffer that is a virtual origin, chosen
  // so that the offsets of the band's own elements fall in its slot.
  Word OriginOf(BufferId id, const Band& band) const {
    if (whole_[id] != nullptr) return whole_[id]->address();
    const Buffer& buffer = plan_.buffers[id];
    const int64_t row_bytes = buffer.bytes() / plan_.stages[band.stage].rows;
    const int64_t offset =
        buffer.cell >= 0 ? layout_.slot.cell_offset(buffer.cell) : layout_.output_offsets.at(id);
    return slots_.address() + band.slot * layout_.slot.bytes() + offset - band.begin * row_bytes;
  }

  std::vector<View> ViewsOf(const Step& step, const Band& band, const Box& box) const {
    std::vector<View> views;
    views.reserve(step.accesses.size());
    for (const Access& access : step.accesses) {
      const bool is_iota = access.buffer == kNoBuffer;
      const int64_t bytes = is_iota ? 1 : SizeOf(plan_.buffers[access.buffer].dtype);
      const Word origin = is_iota ? 0 : OriginOf(access.buffer, band);
      views.push_back({origin + box.OffsetIn(access.layout) * bytes, bytes, access.layout.strides,
                       access.gathered});
    }
    return views;
  }

  absl::Status EnqueueBand(const LaunchContext& launch, const Band& band) const {
    const Stage& stage = plan_.stages[band.stage];
    for (size_t i = 0; i < stage.steps.size(); ++i) {
      const Step& step = stage.steps[i];
      const int64_t share = stage.RowsOf(step);
      for (const Box& box : BoxesOf(step, band.begin * share, band.end * share)) {
        HP_RETURN_IF_ERROR(lowered_->stages[band.stage].kernels[i]->Enqueue(
            launch, box.shape, ViewsOf(step, band, box)));
      }
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Gpu> gpu_;
  const Device& device_;
  const Job& job_;
  const Plan& plan_;
  const std::shared_ptr<const LoweredPlan> lowered_;
  KernelWait kernel_wait_;
  // By buffer.
  std::vector<std::shared_ptr<GpuCopy>> whole_;
  std::vector<std::shared_ptr<GpuCopy>> lagging_;  // lack the last rows, until GetReady() is done
  std::vector<std::unique_ptr<Upload>> uploads_;
  // Of the current stage.
  StageLayout layout_;
  DeviceMemory slots_;
};

}  // namespace

std::unique_ptr<Runner> MakeRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job) {
  return std::make_unique<GpuRunner>(std::move(gpu), device, job);
}

}  // namespace halfpipe::cuda
