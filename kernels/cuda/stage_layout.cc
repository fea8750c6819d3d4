#include "kernels/cuda/stage_layout.h"

#include <algorithm>
#include <numeric>

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::cuda {
namespace {

constexpr int64_t kAlignment = 256;

int64_t RowsPerBand(const Stage& stage, double share_of_limit) {
  const auto most = static_cast<int64_t>(static_cast<double>(stage.rows) / share_of_limit);
  // Bands are about equal. Where they can, they start on a multiple of 256 rows, to give cuBLASLt
  // whole tiles, or at least of kGroup, which keeps vector accesses aligned.
  const int64_t even = DivideUp(stage.rows, DivideUp(stage.rows, std::max<int64_t>(most, 1)));
  for (const int64_t unit : {256, kernel::kGroup}) {
    if (most >= unit) return std::min(RoundUp(even, unit), most / unit * unit);
  }
  return even;
}

}  // namespace

StageLayout LayOutStage(const Job& job, int index, const LoweredStage& lowered,
                        const Tuning& tuning, absl::FunctionRef<bool(BufferId)> must_upload) {
  const Plan& plan = *job.plan;
  const Stage& stage = plan.stages[index];

  // Counts only the transfers that grow with the rows, since only those can overlap with the work
  // of other bands.
  int64_t uploaded = 0;
  for (const BufferId id : stage.inputs) {
    if (!must_upload(id)) continue;
    uploaded += (plan.ElementsRead(id, index, 0, stage.rows) - plan.ElementsRead(id, index, 0, 1)) *
                SizeOf(plan.buffers[id].dtype);
  }
  int64_t streamed = 0;
  double scratch = std::accumulate(stage.cell_row_bytes.begin(), stage.cell_row_bytes.end(), 0.0) *
                   static_cast<double>(stage.rows);
  for (const BufferId id : stage.allocated) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.written_in_order && job.Delivers(id, Delivery::kStream)) streamed += buffer.bytes();
    if (!job.HoldsWhole(id)) scratch += static_cast<double>(buffer.bytes());
  }

  const double share_of_limit = std::max(
      {static_cast<double>(uploaded + streamed) / static_cast<double>(tuning.band_transfer_bytes),
       scratch / static_cast<double>(tuning.band_scratch_bytes),
       lowered.map_elements / static_cast<double>(tuning.band_work)});
  StageLayout layout;
  const int64_t rows = share_of_limit <= 1 ? stage.rows : RowsPerBand(stage, share_of_limit);
  layout.banding.rows = rows;
  layout.banding.slots =
      static_cast<int>(std::min<int64_t>(tuning.streams, DivideUp(stage.rows, rows)));
  layout.streamed_bytes = streamed / stage.rows * rows;

  layout.slot = SlotLayout(stage, rows, kAlignment);
  for (const BufferId id : stage.allocated) {
    if (job.HoldsWhole(id)) continue;
    layout.output_offsets[id] = layout.slot.Add(plan.buffers[id].bytes() / stage.rows);
  }
  return layout;
}

}  // namespace halfpipe::cuda
