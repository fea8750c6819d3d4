#include "kernels/cpu/profiling_runner.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "kernels/base/arithmetic.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/traffic.h"
#include "kernels/runtime/job_profile.h"

namespace halfpipe::cpu {
namespace {

// Among those of `elements` from `begin` to `end`, in row-major order.
NonFinite CountInRange(const StridedElements& elements, DType dtype, const Region& region,
                       int64_t begin, int64_t end) {
  const int64_t run = elements.shape.back();
  NonFinite found;
  while (begin < end) {
    int64_t offset = elements.layout.offset - region.first;
    int64_t rest = begin;
    for (size_t axis = elements.shape.size(); axis-- > 0; rest /= elements.shape[axis]) {
      offset += rest % elements.shape[axis] * elements.layout.strides[axis];
    }
    const int64_t count = std::min(run - begin % run, end - begin);
    found += CountNonFinite(dtype, region.data + offset * SizeOf(dtype), count,
                            elements.layout.strides.back());
    begin += count;
  }
  return found;
}

class ProfilingRunner final : public Runner {
 public:
  ProfilingRunner(std::unique_ptr<Runner> runner, RegionFinder region_of, const Job& job,
                  const LoweredPlan& lowered)
      : runner_(std::move(runner)),
        region_of_(std::move(region_of)),
        plan_(*job.plan),
        lowered_(lowered),
        profile_(*job.profile) {}

  absl::StatusOr<Readiness> GetReady() override { return runner_->GetReady(); }

  absl::StatusOr<Banding> BeginStage(int stage) override {
    HP_ASSIGN_OR_RETURN(Banding banding, runner_->BeginStage(stage));
    const std::vector<LoweredStage::Pass>& own = lowered_.stages[stage].passes;
    passes_.clear();
    size_t step = 0;
    for (size_t pass = 0; pass < own.size(); ++pass) {
      passes_.push_back({step, static_cast<int>(pass)});
      // The count cannot wait for the band's end, since a later step may reuse the cell.
      if (pass + 1 == own.size() || own[pass + 1].step != own[pass].step)
        passes_.push_back({step++, kCounts});
    }
    banding.passes = static_cast<int>(passes_.size());
    return banding;
  }

  absl::Status BeginBand(const Band& band) override { return runner_->BeginBand(band); }

  int64_t TileCount(const Band& band, int pass) const override {
    constexpr int64_t kTileElements = 1 << 18;
    const auto [step, own] = passes_[pass];
    if (own != kCounts) return runner_->TileCount(band, own);
    int64_t count = 0;
    for (const StridedElements& elements : FloatsWritten(band, step))
      count += ElementCount(elements.shape);
    return std::max<int64_t>(DivideUp(count, kTileElements), 1);
  }

  // A count is brief if its step is, so that both stay on the core that an unprofiled job would
  // use.
  bool IsBrief(const Band& band, int pass) const override {
    return runner_->IsBrief(band, passes_[passes_[pass].own == kCounts ? pass - 1 : pass].own);
  }

  absl::Status RunTile(const Band& band, int pass, int64_t tile, int worker) override {
    const auto [step, own] = passes_[pass];
    if (own == kCounts) {
      profile_.Add(band.stage, step, {.written = Count(band, step, tile, TileCount(band, pass))});
      return absl::OkStatus();
    }
    const auto start = std::chrono::steady_clock::now();
    absl::Status status = runner_->RunTile(band, own, tile, worker);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    profile_.Add(band.stage, step, {.seconds = time.count()});
    return status;
  }

  absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                               int worker) override {
    return runner_->Fetch(band, buffer, first, count, worker);
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
    return runner_->Keep(output);
  }

 private:
  static constexpr int kCounts = -1;
  struct Pass {
    size_t step = 0;  // within the stage
    int own = 0;      // a pass of `runner_`, or kCounts
  };

  std::vector<StridedElements> FloatsWritten(const Band& band, size_t index) const {
    const Stage& stage = plan_.stages[band.stage];
    const Step& step = stage.steps[index];
    std::vector<StridedElements> written =
        WritesOf(step, band.begin * stage.RowsOf(step), band.end * stage.RowsOf(step));
    std::erase_if(written, [&](const StridedElements& each) {
      return !IsFloat(plan_.buffers[each.buffer].dtype);
    });
    return written;
  }

  // Each tile takes an equal part of everything that the step wrote.
  NonFinite Count(const Band& band, size_t step, int64_t tile, int64_t tiles) const {
    NonFinite found;
    for (const StridedElements& elements : FloatsWritten(band, step)) {
      const int64_t count = ElementCount(elements.shape);
      const int64_t part = DivideUp(count, tiles);
      found += CountInRange(elements, plan_.buffers[elements.buffer].dtype,
                            region_of_(elements.buffer, band), tile * part,
                            std::min(count, (tile + 1) * part));
    }
    return found;
  }

  const std::unique_ptr<Runner> runner_;
  const RegionFinder region_of_;
  const Plan& plan_;
  const LoweredPlan& lowered_;
  JobProfile& profile_;
  std::vector<Pass> passes_;  // of the current stage
};

}  // namespace

std::unique_ptr<Runner> Profiled(std::unique_ptr<Runner> runner, RegionFinder region_of,
                                 const Job& job, const LoweredPlan& lowered) {
  return std::make_unique<ProfilingRunner>(std::move(runner), std::move(region_of), job, lowered);
}

}  // namespace halfpipe::cpu
