#include "kernels/cpu/cpu_runner.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/estimate.h"
#include "kernels/cpu/matmul/joint_product.h"
#include "kernels/cpu/profiling_runner.h"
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
        rearranger_(job, lowered_->wishes),
        whole_(plan_.buffers.size()),
        regions_(plan_.buffers.size()) {}

  absl::StatusOr<Readiness> GetReady() override {
    if (rearranger_.Step()) return Readiness::kNotYet;
    HP_RETURN_IF_ERROR(BindArguments());
    return Readiness::kReady;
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
        HP_ASSIGN_OR_RETURN(whole_[id], AllocateBytes(plan_.buffers[id].bytes()));
        regions_[id] = {whole_[id].get(), 0, /*is_whole=*/true};
      } else {
        streamed_.push_back(id);
      }
    }
    slots_.assign(stage_->banding.slots, {});
    HP_ASSIGN_OR_RETURN(slot_memory_, AllocateBytes(stage_->slot.bytes() * stage_->banding.slots));
    for (const auto& [id, offset] : stage_->cell_buffers)
      regions_[id] = {slot_memory_.get() + offset};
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

  bool IsBrief(const Band& band, int pass) const override {
    return IsBrief(band, stage_->passes[pass]);
  }

  std::optional<Sharing> SharingOf(const Band& band, int pass) const override {
    const LoweredStage::Pass& lowered = stage_->passes[pass];
    if (lowered.weight < 0) return std::nullopt;
    const LoweredWeight& weight = lowered_->weights[lowered.weight];
    const Storage* storage = SharedStorage(job_, weight.read);
    if (storage == nullptr) return std::nullopt;
    Lines lines = weight.read.weight;
    if (weight.read.side == WeightRead::Side::kLeft) {  // then the bands divide the weight
      const Share share = ShareOf(band, lowered);
      lines.offset += share.begin * lines.line_stride;
      lines.count = share.rows();
    }
    return Sharing{{storage, lines}, lowered.weight, weight.passes};
  }

  JointMember MemberOf(const Band& band, int pass) {
    const LoweredStage::Pass& lowered = stage_->passes[pass];
    auto memory = std::make_unique<Memory>(*this, *lowered.step, band);
    return {lowered.kernel, *lowered.kernel->multiplication(),
            &lowered_->weights[lowered.weight].read, RunningShare(band, lowered, *memory),
            std::move(memory)};
  }

  absl::Status RunTile(const Band& band, int pass, int64_t tile, int /*worker*/) override {
    const LoweredStage::Pass& lowered = stage_->passes[pass];
    const Memory memory(*this, *lowered.step, band);
    return lowered.kernel->RunTile(RunningShare(band, lowered, memory), lowered.pass, tile);
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int /*worker*/) override {
    if (whole_[buffer] != nullptr) return Whole(buffer).Slice(first, {count});
    return std::exchange(slots_[band.slot][buffer], {});
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    return TensorHandle(Whole(output.buffer).Slice(0, output.buffer_type().shape));
  }

  Region RegionOf(BufferId id, const Band& band) {
    if (regions_[id].data != nullptr) return regions_[id];
    const Buffer& buffer = plan_.buffers[id];
    if (!buffer.band_local) return {};  // it is empty
    std::byte* data = buffer.cell >= 0 ? SlotStart(band) + stage_->slot.cell_offset(buffer.cell)
                                       : slots_[band.slot].at(id).mutable_data();
    return {data, band.begin * (buffer.elements / stage_rows_)};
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
    const Band band_;
  };

  absl::Status BindArguments() {
    interleaved_.resize(job_.arguments.size());
    for (size_t id = 0; id < job_.arguments.size(); ++id) {
      HP_ASSIGN_OR_RETURN(HostBytes bytes, job_.arguments[id].handle.storage()->OnHost());
      regions_[id] = {bytes.data.get(), 0, /*is_whole=*/true};
      if (!bytes.is_row_major()) {
        interleaved_[id] = {bytes.data.get(), bytes.interleaving};
        regions_[id].interleaved = &interleaved_[id];
      }
      whole_[id] = std::move(bytes.data);
    }
    for (size_t id = job_.arguments.size(); id < plan_.buffers.size(); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.role != Buffer::Role::kLiteral) continue;
      whole_[id] = plan_.literals[buffer.index].shared_data();
      regions_[id] = {whole_[id].get(), 0, /*is_whole=*/true};
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Allocate(BufferId id, int64_t rows) const {
    const Buffer& buffer = plan_.buffers[id];
    return Tensor::Allocate({buffer.dtype, {buffer.elements / stage_rows_ * rows}});
  }

  Tensor Whole(BufferId id) const {
    return {{plan_.buffers[id].dtype, {plan_.buffers[id].elements}}, whole_[id]};
  }

  std::byte* SlotStart(const Band& band) const {
    return slot_memory_.get() + band.slot * stage_->slot.bytes();
  }

  // A shorter step loses more by moving its data between cores than it gains from a second one.
  // Where other jobs keep the workers busy, any step that is not long goes to one.
  bool IsBrief(const Band& band, const LoweredStage::Pass& pass) const {
    constexpr float kBriefSeconds = 4e-6F;
    constexpr float kBriefSecondsInCompany = 50e-6F;
    return pass.seconds <= (band.jobs >= 2 * threads_ ? kBriefSecondsInCompany : kBriefSeconds);
  }

  // While many bands remain, each worker runs a band of its own, in few tiles. The last bands are
  // cut finer, so that all workers can help to finish them. The jobs of a cohort are like bands.
  Share ShareOf(const Band& band, const LoweredStage::Pass& pass) const {
    const Banding& banding = stage_->banding;
    const bool others_are_busy =
        banding.slots == threads_ && stage_rows_ - band.end >= threads_ * banding.rows;
    const bool is_one_workers = others_are_busy || IsBrief(band, pass);
    const int workers =
        std::min(threads_, static_cast<int>(DivideUp(int64_t{2} * threads_, band.jobs)));
    return {band.begin * pass.step_rows, band.end * pass.step_rows, is_one_workers ? 1 : workers};
  }

  Share RunningShare(const Band& band, const LoweredStage::Pass& pass, const Memory& memory) const {
    Share share = ShareOf(band, pass);
    share.memory = &memory;
    share.workspace = SlotStart(band) + stage_->workspace_offset;
    return share;
  }

  const Job& job_;
  const Plan& plan_;
  const std::shared_ptr<const LoweredPlan> lowered_;
  const int threads_;
  Rearranger rearranger_;
  std::vector<std::shared_ptr<std::byte>> whole_;  // by buffer
  // By buffer, for those that are in the same place for every band. A model's weights push all else
  // out of the caches, so this table saves several misses for each access.
  std::vector<Region> regions_;
  std::vector<InterleavedMemory> interleaved_;  // by argument; unused for a row-major one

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
  const LoweredPlan& kernels = *lowered;
  auto runner = std::make_unique<CpuRunner>(job, std::move(lowered), threads);
  if (job.profile == nullptr) return runner;
  RegionFinder region_of = std::bind_front(&CpuRunner::RegionOf, runner.get());
  return Profiled(std::move(runner), std::move(region_of), job, kernels);
}

std::unique_ptr<JointPass> JoinPasses(std::span<const JobPass> passes, int threads) {
  std::vector<JointMember> members;
  members.reserve(passes.size());
  for (const auto& [runner, band, pass] : passes) {
    members.push_back(static_cast<CpuRunner*>(runner)->MemberOf(band, pass));
  }
  const auto& [runner, band, pass] = passes.front();
  return MakeJointProduct(std::move(members), runner->SharingOf(band, pass)->weight.lines, threads);
}

}  // namespace halfpipe::cpu
