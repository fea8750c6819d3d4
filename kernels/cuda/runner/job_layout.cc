#include "kernels/cuda/runner/job_layout.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/base/range_allocator.h"
#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::cuda {
namespace {

// In elements of a map that take as long, as Tuning::band_work counts.
constexpr double kWorkPerFlop = 1.0 / 128;  // without tensor cores
constexpr double kWorkPerLaunch = 1 << 20;

int64_t RowsPerBand(const Stage& stage, double share_of_limit) {
  const auto most = static_cast<int64_t>(static_cast<double>(stage.rows) / share_of_limit);
  // Bands are about equal. Where they can, they start on a multiple of 256 rows, to give products
  // whole tiles, or at least of kGroup, which keeps vector accesses aligned.
  const int64_t even = DivideUp(stage.rows, DivideUp(stage.rows, std::max<int64_t>(most, 1)));
  for (const int64_t unit : {256, kernel::kGroup}) {
    if (most >= unit) return std::min(RoundUp(even, unit), most / unit * unit);
  }
  return even;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const Job& job, const LoweredPlan& lowered, const Tuning& tuning,
                absl::FunctionRef<bool(BufferId)> is_uploaded)
      : job_(job),
        plan_(*job.plan),
        lowered_(lowered),
        tuning_(tuning),
        is_uploaded_(is_uploaded),
        uploaded_elements_(plan_.buffers.size()) {}

  JobLayout Build() && {
    layout_.stages.resize(plan_.stages.size());
    layout_.places.resize(plan_.buffers.size());
    FindStreamedOutputs();
    if (std::ranges::any_of(lowered_.stages, &LoweredStage::gathers)) {
      PlaceInBlock(tuning_.streams * int64_t{sizeof(kernel::Fault)});
    }
    // A flight uploads before its first launch, so uploads share no memory with earlier stages.
    for (BufferId id = 0; id < std::ssize(plan_.buffers); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (!buffer.reads.empty() && is_uploaded_(id)) layout_.places[id] = Choose(buffer.bytes());
    }
    for (int stage = 0; stage < std::ssize(plan_.stages); ++stage) {
      JoinFlight(stage, CutIntoBands(stage));
      PlaceBuffers(stage);
    }
    layout_.peak_bytes += layout_.block_bytes;
    return std::move(layout_);
  }

 private:
  // What a stage adds to a flight.
  struct Load {
    double work = 0;
    int64_t transfer_bytes = 0;
    bool awaits_input = false;
  };

  void FindStreamedOutputs() {
    std::vector<bool> seen(plan_.buffers.size());
    for (size_t output = 0; output < plan_.outputs.size(); ++output) {
      const BufferId id = plan_.outputs[output].buffer;
      const int stage = plan_.buffers[id].last_write_stage;
      if (job_.deliveries[output] != Delivery::kStream || stage < 0 || seen[id]) continue;
      seen[id] = true;
      layout_.stages[stage].streamed.push_back(id);
    }
  }

  Load CutIntoBands(int index) {
    const Stage& stage = plan_.stages[index];
    StageLayout& layout = layout_.stages[index];
    const Work& work = lowered_.stages[index].work;
    Load load = {.work = std::max(work.map_elements, work.other_flops * kWorkPerFlop)};

    // Only the transfers that grow with the rows can overlap with the work of other bands.
    int64_t uploaded = 0;
    for (const BufferId id : stage.inputs) {
      if (layout_.places[id].kind == Place::Kind::kNone) continue;
      const Buffer& buffer = plan_.buffers[id];
      const int64_t before = uploaded_elements_[id];
      const int64_t after = plan_.ElementsRead(id, index, 0, stage.rows);
      if (after <= before) continue;
      uploaded_elements_[id] = after;
      const int64_t for_first_row = std::max(before, plan_.ElementsRead(id, index, 0, 1));
      uploaded += (after - for_first_row) * SizeOf(buffer.dtype);
      load.transfer_bytes += (after - before) * SizeOf(buffer.dtype);
      load.awaits_input |= buffer.role == Buffer::Role::kBinding && job_.arguments[id].arriving;
    }
    int64_t streamed = 0;
    for (const BufferId id : layout.streamed) {
      load.transfer_bytes += plan_.buffers[id].bytes();
      if (plan_.buffers[id].written_in_order) streamed += plan_.buffers[id].bytes();
    }
    double scratch =
        std::accumulate(stage.cell_row_bytes.begin(), stage.cell_row_bytes.end(), 0.0) *
        static_cast<double>(stage.rows);
    for (const BufferId id : stage.allocated) {
      if (!job_.HoldsWhole(id)) scratch += static_cast<double>(plan_.buffers[id].bytes());
    }

    const double share_of_limit =
        std::max({static_cast<double>(uploaded + streamed) /
                      static_cast<double>(tuning_.band_transfer_bytes),
                  scratch / static_cast<double>(tuning_.band_scratch_bytes),
                  load.work / static_cast<double>(tuning_.band_work)});
    const int64_t rows = share_of_limit <= 1 ? stage.rows : RowsPerBand(stage, share_of_limit);
    // With nothing to transfer, a second band is enough to keep the GPU busy.
    const int slots = uploaded + streamed > 0 ? tuning_.streams : std::min(tuning_.streams, 2);
    layout.banding.rows = rows;
    layout.banding.slots = static_cast<int>(std::min<int64_t>(slots, DivideUp(stage.rows, rows)));
    layout.streamed_bytes = streamed / stage.rows * rows;
    load.work += kWorkPerLaunch * static_cast<double>(stage.steps.size());
    return load;
  }

  // A flight has the limits of a band, since a job can be cancelled or yield only between flights.
  void JoinFlight(int index, const Load& load) {
    const int64_t bands = DivideUp(plan_.stages[index].rows, layout_.stages[index].banding.rows);
    flight_.work += load.work;
    flight_.transfer_bytes += load.transfer_bytes;
    if (flight_start_ < 0 || bands > 1 || load.awaits_input ||
        flight_.work > static_cast<double>(tuning_.band_work) ||
        flight_.transfer_bytes > tuning_.band_transfer_bytes) {
      flight_start_ = index;
      flight_ = load;
      layout_.flights += bands;
    }
    layout_.stages[flight_start_].flight_end = index;
    if (bands > 1) flight_start_ = -1;
  }

  void PlaceBuffers(int index) {
    const Stage& stage = plan_.stages[index];
    StageLayout& layout = layout_.stages[index];
    layout.slot = SlotLayout(stage, layout.banding.rows, kMemoryAlignment);
    for (const BufferId id : stage.allocated) {
      const int64_t bytes = plan_.buffers[id].bytes();
      if (!job_.HoldsWhole(id)) {
        layout_.places[id] = {Place::Kind::kSlot, layout.slot.Add(bytes / stage.rows)};
      } else if (job_.Delivers(id, Delivery::kKeep)) {
        layout_.places[id] = {Place::Kind::kKept};
      } else {
        layout_.places[id] = Choose(bytes);
      }
    }
    layout.slots = Choose(layout.slots_bytes());

    ForEachBorn(plan_, index,
                [&](BufferId id) { Hold(layout_.places[id], plan_.buffers[id].bytes()); });
    Hold(layout.slots, layout.slots_bytes());
    Release(layout.slots, layout.slots_bytes());
    ForEachDying(plan_, index,
                 [&](BufferId id) { Release(layout_.places[id], plan_.buffers[id].bytes()); });
  }

  Place PlaceInBlock(int64_t bytes) {
    const int64_t offset = *block_.Allocate(bytes);  // NOLINT(bugprone-unchecked-optional-access)
    layout_.block_bytes = std::max(layout_.block_bytes, offset + bytes);
    return {Place::Kind::kBlock, offset};
  }

  Place Choose(int64_t bytes) {
    if (bytes == 0) return {};
    return bytes > tuning_.packed_bytes ? Place{Place::Kind::kSeparate} : PlaceInBlock(bytes);
  }

  void Hold(const Place& place, int64_t bytes) {
    if (place.kind != Place::Kind::kSeparate && place.kind != Place::Kind::kKept) return;
    separate_bytes_ += bytes;
    layout_.peak_bytes = std::max(layout_.peak_bytes, separate_bytes_);
  }

  void Release(const Place& place, int64_t bytes) {
    if (place.kind == Place::Kind::kBlock) block_.Free(place.offset, bytes);
    if (place.kind == Place::Kind::kSeparate) separate_bytes_ -= bytes;
  }

  const Job& job_;
  const Plan& plan_;
  const LoweredPlan& lowered_;
  const Tuning& tuning_;
  const absl::FunctionRef<bool(BufferId)> is_uploaded_;
  JobLayout layout_;
  std::vector<int64_t> uploaded_elements_;  // by buffer, for the stages so far
  RangeAllocator block_{std::numeric_limits<int64_t>::max(), kMemoryAlignment};
  int64_t separate_bytes_ = 0;
  // The flight that the next stage may join.
  int flight_start_ = -1;
  Load flight_;
};

}  // namespace

JobLayout LayOutJob(const Job& job, const LoweredPlan& lowered, const Tuning& tuning,
                    absl::FunctionRef<bool(BufferId)> is_uploaded) {
  return LayoutBuilder(job, lowered, tuning, is_uploaded).Build();
}

}  // namespace halfpipe::cuda
