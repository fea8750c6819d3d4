// How a job is cut into bands and flights on a GPU, and where it keeps its buffers.
//
// A flight is the work that is queued on one stream and then waited for: one band of a stage that
// has several, or consecutive stages of one band each.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/cuda/lowering.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/slot_layout.h"

namespace halfpipe::cuda {

// Where a buffer is, or the slots of a stage.
struct Place {
  enum class Kind : uint8_t {
    kNone,      // it is empty or unused, or an input that has a copy on the GPU
    kBlock,     // at `offset` in the job's block, where others lie before and after its lifetime
    kSeparate,  // in an allocation of its own
    kKept,      // the same, but it is an output that outlives the job
    kSlot,      // each band has its part at `offset` in its slot
  };

  Kind kind = Kind::kNone;
  int64_t offset = 0;
};

struct StageLayout {
  Banding banding;
  SlotLayout slot;
  Place slots;
  // The last stage of the flight that this stage begins, or -1 if it is in an earlier one's.
  int flight_end = -1;
  // The streamed outputs that the stage finishes.
  std::vector<BufferId> streamed;
  // The bytes of those that are written in order, for one band.
  int64_t streamed_bytes = 0;

  int64_t slots_bytes() const { return slot.bytes() * banding.slots; }
};

struct JobLayout {
  std::vector<StageLayout> stages;
  std::vector<Place> places;  // by buffer
  // The block begins with a kernel::Fault for each slot, if the plan has a gather.
  int64_t block_bytes = 0;
  // The most GPU memory at any time, besides copies of inputs and the steps' scratch.
  int64_t peak_bytes = 0;
  int64_t flights = 0;
};

// `is_uploaded` tells which inputs are uploaded for this job alone.
JobLayout LayOutJob(const Job& job, const LoweredPlan& lowered, const Tuning& tuning,
                    absl::FunctionRef<bool(BufferId)> is_uploaded);

// Calls `visit` for each buffer whose memory is first needed by `stage`, or last needed by it.
// Those with no Place of their own may be among them.
template <typename Visit>
void ForEachBorn(const Plan& plan, int stage, Visit visit) {
  for (const BufferId id : plan.stages[stage].inputs) {
    if (plan.buffers[id].reads.front().stage == stage) visit(id);
  }
  for (const BufferId id : plan.stages[stage].allocated) visit(id);
}

template <typename Visit>
void ForEachDying(const Plan& plan, int stage, Visit visit) {
  for (const BufferId id : plan.stages[stage].inputs) {
    if (plan.buffers[id].reads.back().stage == stage) visit(id);
  }
  for (const BufferId id : plan.stages[stage].released) visit(id);
}

}  // namespace halfpipe::cuda
