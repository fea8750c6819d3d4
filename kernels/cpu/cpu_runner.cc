#include "kernels/cpu/cpu_runner.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

class CpuRunner final : public Runner {
 public:
  CpuRunner(const Job& job, std::shared_ptr<const LoweredPlan> lowered, int threads)
      : job_(job),
        plan_(*job.plan),
        lowered_(std::move(lowered)),
        threads_(threads),
        whole_(plan_.buffers.size()) {}

  absl::Status BindArguments() {
    for (size_t id = 0; id < plan_.buffers.size(); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.role == Buffer::Role::kLiteral) whole_[id] = plan_.literals[buffer.index];
      if (buffer.role != Buffer::Role::kBinding) continue;
      HP_ASSIGN_OR_RETURN(whole_[id], job_.arguments[buffer.index].handle.Host());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Banding> BeginStage(int index) override {
    slot_memory_.reset();
    if (index > 0) {
      for (const BufferId id : plan_.stages[index - 1].released) whole_[id] = {};
    }
    stage_ = &lowered_->stages[index];
    stage_rows_ = plan_.stages[index].rows;
    streamed_.clear();
    for (const BufferId id : plan_.stages[index].allocated) {
      if (job_.HoldsWhole(id)) {
        HP_ASSIGN_OR_RETURN(whole_[id], Allocate(id, stage_rows_));
      } else {
        streamed_.push_back(id);
      }
    }
    slots_.assign(stage_->banding.slots, {});
    HP_ASSIGN_OR_RETURN(slot_memory_, AllocateBytes(stage_->slot.bytes() * stage_->banding.slots));
    return stage_->banding;
  }

  absl::Status BeginBand(const Band& band) override {
    for (const BufferId id : streamed_) {
      HP_ASSIGN_OR_RETURN(slots_[band.slot][id], Allocate(id, band.end - band.begin));
    }
    return absl::OkStatus();
  }

  int64_t TileCount(const Band& band, int pass) const override {
    const LoweredStage::Pass& lowered = stage_->passes[pass];
    return lowered.kernel->TileCount(ShareOf(band, lowered), lowered.pass);
  }

  absl::Status RunTile(const Band& band, int pass, int64_t tile, int /*worker*/) override {
    const LoweredStage::Pass& lowered = stage_->passes[pass];
    const Memory memory(*this, *lowered.step, band);
    Share share = ShareOf(band, lowered);
    share.memory = &memory;
    share.workspace = SlotStart(band) + stage_->workspace_offset;
    return lowered.kernel->RunTile(share, lowered.pass, tile);
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int /*worker*/) override {
    if (whole_[buffer].data() != nullptr) return whole_[buffer].Slice(first, {count});
    return std::exchange(slots_[band.slot][buffer], {});
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    return TensorHandle(whole_[output.buffer].Slice(0, output.buffer_type().shape));
  }

 private:
  class Memory final : public BandMemory {
   public:
    Memory(CpuRunner& runner, const Step& step, const Band& band)
        : runner_(runner), step_(step), band_(band) {}
    Region RegionOf(int access) const override {
      return runner_.RegionOf(step_.accesses[access].buffer, band_);
    }

   private:
    CpuRunner& runner_;
    const Step& step_;
    const Band& band_;
  };

  absl::StatusOr<Tensor> Allocate(BufferId id, int64_t rows) const {
    const Buffer& buffer = plan_.buffers[id];
    const int64_t elements =
        rows == stage_rows_ ? buffer.elements : buffer.elements / stage_rows_ * rows;
    return Tensor::Allocate({buffer.dtype, {elements}});
  }

  std::byte* SlotStart(const Band& band) const {
    return slot_memory_.get() + band.slot * stage_->slot.bytes();
  }

  Region RegionOf(BufferId id, const Band& band) {
    const Buffer& buffer = plan_.buffers[id];
    if (!buffer.band_local || whole_[id].data() != nullptr) {
      return {.data = whole_[id].mutable_data(), .is_whole = true};
    }
    std::byte* data = buffer.cell >= 0 ? SlotStart(band) + stage_->slot.cell_offset(buffer.cell)
                                       : slots_[band.slot].at(id).mutable_data();
    return {data, band.begin * (buffer.elements / stage_rows_)};
  }

  // While many bands remain, each worker runs a band of its own, in few tiles. The last bands are
  // cut finer, so that all workers can help to finish them.
  Share ShareOf(const Band& band, const LoweredStage::Pass& pass) const {
    const Banding& banding = stage_->banding;
    const bool others_are_busy =
        banding.slots == threads_ && stage_rows_ - band.end >= threads_ * banding.rows;
    return {band.begin * pass.step_rows, band.end * pass.step_rows, others_are_busy ? 1 : threads_};
  }

  const Job& job_;
  const Plan& plan_;
  const std::shared_ptr<const LoweredPlan> lowered_;
  const int threads_;
  std::vector<Tensor> whole_;  // by buffer

  const LoweredStage* stage_ = nullptr;
  int64_t stage_rows_ = 0;
  // Streamed outputs that are never held whole. Each band writes its part into a tensor in
  // `slots_`, which Fetch() hands over.
  std::vector<BufferId> streamed_;
  std::vector<std::map<BufferId, Tensor>> slots_;
  std::shared_ptr<std::byte> slot_memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> MakeRunner(const Job& job,
                                                   std::shared_ptr<const LoweredPlan> lowered,
                                                   int threads) {
  auto runner = std::make_unique<CpuRunner>(job, std::move(lowered), threads);
  HP_RETURN_IF_ERROR(runner->BindArguments());
  return runner;
}

int64_t PeakBytes(const Job& job, const LoweredPlan& lowered) {
  const Plan& plan = *job.plan;
  int64_t held = 0;
  int64_t peak = 0;
  for (size_t index = 0; index < lowered.stages.size(); ++index) {
    const LoweredStage& stage = lowered.stages[index];
    const int64_t rows = plan.stages[index].rows;
    const int64_t unsent_rows = std::min(rows, stage.banding.unsent_bands() * stage.banding.rows);
    for (const BufferId id : plan.stages[index].allocated) {
      const int64_t bytes = plan.buffers[id].bytes();
      held += job.HoldsWhole(id) ? bytes : bytes / rows * unsent_rows;
    }
    peak = std::max(peak, held + stage.slot.bytes() * stage.banding.slots);
    for (const BufferId id : plan.stages[index].released) held -= plan.buffers[id].bytes();
  }
  return peak;
}

}  // namespace halfpipe::cpu
