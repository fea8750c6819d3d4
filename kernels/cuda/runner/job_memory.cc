#include "kernels/cuda/runner/job_memory.h"

#include <algorithm>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {

JobMemory::JobMemory(std::shared_ptr<Gpu> gpu, const Job& job, JobLayout layout)
    : gpu_(std::move(gpu)),
      plan_(*job.plan),
      layout_(std::move(layout)),
      replay_(gpu_->replays().Take(job.plan, Replay::User::kJob)),
      addresses_(plan_.buffers.size()) {
  replay_->graphs.BeginJob();
}

JobMemory::~JobMemory() { gpu_->replays().Return(std::move(replay_)); }

int64_t JobMemory::BytesToCome() const {
  return layout_.peak_bytes - std::min(replay_->block.bytes(), layout_.block_bytes);
}

absl::Status JobMemory::FitBlock(Stream& stream) {
  // A running job's block cannot be reclaimed, so it must not be far too large.
  constexpr int64_t kMostSpareBytes = 256 * kMiB;
  const int64_t needed = layout_.block_bytes;
  DeviceMemory& block = replay_->block;
  if (needed <= block.bytes() && block.bytes() <= needed + needed / 8 + kMostSpareBytes) {
    return absl::OkStatus();
  }
  // Sizes that have grown will grow again, and each new address means a patch for every launch.
  const int64_t spare = block.bytes() > 0 ? std::min(needed / 8, kMostSpareBytes) : 0;
  block = {};
  absl::StatusOr<DeviceMemory> larger = stream.Allocate(needed + spare);
  if (spare > 0 && absl::IsResourceExhausted(larger.status())) larger = stream.Allocate(needed);
  HP_ASSIGN_OR_RETURN(block, std::move(larger));
  return absl::OkStatus();
}

absl::Status JobMemory::EnterStage(int stage, Stream& stream) {
  if (stage == 0) {
    HP_RETURN_IF_ERROR(FitBlock(stream));
  } else {
    stream.Free(std::move(separate_slots_));
    ForEachDying(plan_, stage - 1, [&](BufferId id) {
      if (layout_.places[id].kind != Place::Kind::kSeparate) return;
      stream.Free(std::move(separate_.extract(id).mapped()));
    });
  }

  absl::Status status;
  ForEachBorn(plan_, stage, [&](BufferId id) {
    if (status.ok()) status = Allocate(id, stream);
  });
  HP_RETURN_IF_ERROR(status);
  const StageLayout& layout = layout_.stages[stage];
  slots_ = replay_->block.address() + layout.slots.offset;
  if (layout.slots.kind == Place::Kind::kSeparate) {
    HP_ASSIGN_OR_RETURN(separate_slots_, stream.Allocate(layout.slots_bytes()));
    slots_ = separate_slots_.address();
  }
  return absl::OkStatus();
}

absl::Status JobMemory::Allocate(BufferId id, Stream& stream) {
  if (addresses_[id] != 0) return absl::OkStatus();
  const Place& place = layout_.places[id];
  switch (place.kind) {
    case Place::Kind::kNone:
    case Place::Kind::kSlot:
      return absl::OkStatus();
    case Place::Kind::kBlock:
      addresses_[id] = replay_->block.address() + place.offset;
      return absl::OkStatus();
    case Place::Kind::kSeparate:
    case Place::Kind::kKept: {
      HP_ASSIGN_OR_RETURN(DeviceMemory memory, stream.Allocate(plan_.buffers[id].bytes()));
      addresses_[id] = memory.address();
      if (place.kind == Place::Kind::kKept) {
        kept_[id] = std::make_shared<GpuCopy>(gpu_, std::move(memory));
      } else {
        separate_[id] = std::move(memory);
      }
      return absl::OkStatus();
    }
  }
  HP_UNREACHABLE();
}

Word JobMemory::OriginOf(BufferId id, const Band& band) const {
  if (addresses_[id] != 0) return addresses_[id];
  const Buffer& buffer = plan_.buffers[id];
  const Place& place = layout_.places[id];
  if (buffer.cell < 0 && place.kind != Place::Kind::kSlot) return 0;  // it is empty
  const SlotLayout& slot = layout_.stages[band.stage].slot;
  const int64_t offset = buffer.cell >= 0 ? slot.cell_offset(buffer.cell) : place.offset;
  const int64_t row_bytes = buffer.bytes() / plan_.stages[band.stage].rows;
  return slots_ + band.slot * slot.bytes() + offset - band.begin * row_bytes;
}

Word JobMemory::FaultOf(int slot) const {
  return replay_->block.address() + slot * Word{sizeof(kernel::Fault)};
}

}  // namespace halfpipe::cuda
