#include "kernels/cuda/runner/input_copies.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// The GPU's copy is row-major, so interleaved rows go through a buffer.
absl::Status UploadRange(Stream& stream, const HostBytes& host, const GpuCopy& copy, int64_t begin,
                         int64_t end) {
  constexpr int64_t kPieceBytes = 1 << 20;
  std::vector<std::byte> piece;
  for (const int64_t plain = std::min(host.interleaving.bytes(), end); begin < plain;
       begin += std::ssize(piece)) {
    piece.resize(std::min(kPieceBytes, plain - begin));
    host.Read(begin, std::ssize(piece), piece.data());
    HP_RETURN_IF_ERROR(stream.Upload(copy.address() + begin, piece.data(), std::ssize(piece)));
  }
  if (begin >= end) return absl::OkStatus();
  return stream.Upload(copy.address() + begin, host.data.get() + begin, end - begin);
}

}  // namespace

InputCopies::InputCopies(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job)
    : gpu_(std::move(gpu)),
      device_(device),
      job_(job),
      plan_(*job.plan),
      whole_(job.arguments.size()),
      lagging_(job.arguments.size()) {}

absl::StatusOr<Runner::Readiness> InputCopies::Bring(std::chrono::milliseconds patience) {
  // First take a reference to each copy that exists, so that none is evicted to make room for
  // another input of this job.
  for (BufferId id = 0; id < std::ssize(whole_); ++id) {
    if (whole_[id] == nullptr) HoldCopy(id);
  }
  for (BufferId id = 0; id < std::ssize(whole_); ++id) {
    if (whole_[id] != nullptr || plan_.buffers[id].reads.empty() || !StaysOnGpu(id)) continue;
    Storage& storage = *job_.arguments[id].handle.storage();
    if (!gpu_->copies().BeginUpload(storage, patience)) return Runner::Readiness::kNotYet;
    const absl::Cleanup end = [&] { gpu_->copies().EndUpload(storage); };
    if (!HoldCopy(id)) HP_RETURN_IF_ERROR(CatchUp(id));
  }
  lagging_.clear();
  return Runner::Readiness::kReady;
}

// Whether an input's copy is kept for later jobs.
bool InputCopies::StaysOnGpu(BufferId id) const {
  const Job::Argument& argument = job_.arguments[id];
  return argument.resident && !argument.arriving;
}

// Takes a reference to the argument's copy on this GPU. Returns whether that has all its rows.
bool InputCopies::HoldCopy(BufferId id) {
  Storage::Replica replica = job_.arguments[id].handle.storage()->ReplicaOn(&device_);
  lagging_[id] = std::static_pointer_cast<GpuCopy>(std::move(replica.copy));
  if (lagging_[id] == nullptr || replica.current_bytes < plan_.buffers[id].bytes() ||
      !replica.stale.empty()) {
    return false;
  }
  whole_[id] = std::move(lagging_[id]);
  gpu_->copies().Touch(*whole_[id]);
  return true;
}

// Uploads the rows that the argument's copy lacks, or that have changed. It reads no further than
// the argument's end, where an append may be writing.
absl::Status InputCopies::CatchUp(BufferId id) {
  const std::shared_ptr<Storage>& storage = job_.arguments[id].handle.storage();
  const int64_t bytes = plan_.buffers[id].bytes();
  HP_ASSIGN_OR_RETURN(const HostBytes host, storage->OnHost());
  lagging_[id] = nullptr;
  Storage::Replica old = storage->ReplicaOn(&device_);
  HP_ASSIGN_OR_RETURN(const std::shared_ptr<GpuCopy> copy, CopyWithRoom(*storage, bytes, old));
  const int64_t kept = std::min(old.current_bytes, bytes);
  HP_RETURN_IF_ERROR(gpu_->WithStream([&](Stream& stream) {
    if (kept > 0 && copy != old.copy) {
      const Word source = static_cast<const GpuCopy&>(*old.copy).address();
      HP_RETURN_IF_ERROR(stream.Copy(copy->address(), source, kept));
    }
    for (const auto [offset, length] : old.stale) {
      HP_RETURN_IF_ERROR(UploadRange(stream, host, *copy, offset, std::min(offset + length, kept)));
    }
    return UploadRange(stream, host, *copy, kept, bytes);
  }));
  whole_[id] = copy;
  storage->SetReplica(&device_, {copy, bytes});
  gpu_->copies().Add(storage, &device_, *copy);
  return absl::OkStatus();
}

// The copy in `old` if it can hold `bytes`, or else a new one. If the two do not fit together,
// this gives up `old`.
absl::StatusOr<std::shared_ptr<GpuCopy>> InputCopies::CopyWithRoom(Storage& storage, int64_t bytes,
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

}  // namespace halfpipe::cuda
