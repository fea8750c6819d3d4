#include "kernels/cuda/stage_layout.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/compiler/plan/box.h"
#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::cuda {
namespace {

constexpr int64_t kAlignment = 256;

int64_t RowsPerBand(const Stage& stage, double share_of_limit) {
  const auto most = static_cast<int64_t>(static_cast<double>(stage.rows) / share_of_limit);
  // Bands are about equal, and start on whole tiles or at least on whole groups.
  const int64_t even = DivideUp(stage.rows, DivideUp(stage.rows, std::max<int64_t>(most, 1)));
  for (const int64_t unit : {256, kernel::kGroup}) {
    if (most >= unit) return std::min(RoundUp(even, unit), most / unit * unit);
  }
  return even;
}

}  // namespace

bool IsStreamed(const Job& job, BufferId buffer) {
  if (!job.plan->buffers[buffer].is_output) return false;
  for (size_t i = 0; i < job.deliveries.size(); ++i) {
    if (job.plan->outputs[i].buffer == buffer && job.deliveries[i] == Delivery::kStream) {
      return true;
    }
  }
  return false;
}

int64_t ElementsRead(const Stage& stage, BufferId buffer, int64_t begin, int64_t end) {
  int64_t elements = 0;
  for (const Step& step : stage.steps) {
    const int64_t share = step.row_count() / stage.rows;
    for (const Access& access : step.accesses) {
      if (access.buffer != buffer) continue;
      elements = std::max(elements, ExtentOf(step, access, begin * share, end * share).highest + 1);
    }
  }
  return elements;
}

StageLayout LayOutStage(const Job& job, int index, const LoweredStage& lowered,
                        const Tuning& tuning, absl::FunctionRef<bool(BufferId)> must_upload) {
  const Plan& plan = *job.plan;
  const Stage& stage = plan.stages[index];

  // Only transfers that follow the rows can overlap with the work on other rows.
  int64_t uploaded = 0;
  for (const BufferId id : lowered.given) {
    if (!must_upload(id)) continue;
    uploaded += (ElementsRead(stage, id, 0, stage.rows) - ElementsRead(stage, id, 0, 1)) *
                SizeOf(plan.buffers[id].dtype);
  }
  int64_t streamed = 0;
  std::vector<int64_t> region_row_bytes = stage.cell_row_bytes;
  std::map<BufferId, size_t> regions;
  for (const BufferId id : lowered.born) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.written_in_order && IsStreamed(job, id)) streamed += buffer.bytes();
    if (job.HoldsWhole(id)) continue;
    regions[id] = buffer.cell >= 0 ? buffer.cell : region_row_bytes.size();
    if (buffer.cell < 0) region_row_bytes.push_back(buffer.bytes() / stage.rows);
  }
  const double scratch = std::accumulate(region_row_bytes.begin(), region_row_bytes.end(), 0.0) *
                         static_cast<double>(stage.rows);

  const double share_of_limit = std::max(
      {static_cast<double>(uploaded + streamed) / static_cast<double>(tuning.band_transfer_bytes),
       scratch / static_cast<double>(tuning.band_scratch_bytes),
       lowered.work / static_cast<double>(tuning.band_work)});
  StageLayout layout;
  const int64_t rows = share_of_limit <= 1 ? stage.rows : RowsPerBand(stage, share_of_limit);
  layout.banding.rows = rows;
  layout.banding.slots =
      static_cast<int>(std::min<int64_t>(tuning.streams, DivideUp(stage.rows, rows)));
  layout.streamed_bytes = streamed / stage.rows * rows;

  std::vector<int64_t> starts;
  for (const int64_t row_bytes : region_row_bytes) {
    starts.push_back(layout.slot_bytes);
    layout.slot_bytes += RoundUp(row_bytes * rows, kAlignment);
  }
  for (const auto& [id, region] : regions) layout.offsets[id] = starts[region];
  return layout;
}

}  // namespace halfpipe::cuda
