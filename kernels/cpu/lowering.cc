#include "kernels/cpu/lowering.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// What a band writes should stay in L2, unless a kernel wants more rows.
constexpr int64_t kCachedBandBytes = 512 << 10;
constexpr int64_t kMostBandBytes = 16 << 20;
constexpr int64_t kMostBytesInFlight = 128 << 20;

// What the kernels of a stage need, in terms of the stage's rows.
struct RowNeeds {
  int64_t bytes = 0;
  // What a row writes to buffers that are filled out of order. Those are held whole, so this takes
  // room in the caches, but smaller bands would save no memory.
  int64_t scattered_bytes = 0;
  int64_t workspace_bytes = 0;
  int64_t good_rows = 1;
  // Bands should be a multiple of this many rows, so that they split no matrix of a batch.
  int64_t row_multiple = 1;
};

Banding BandsFor(int64_t stage_rows, const RowNeeds& needs, int threads) {
  const int64_t row_bytes = std::max<int64_t>(needs.bytes, 1);
  const int64_t wanted =
      std::max({kCachedBandBytes / (row_bytes + needs.scattered_bytes),
                std::min(needs.good_rows, kMostBandBytes / row_bytes), int64_t{1}});
  // A matrix that is too large for a band is cut evenly, so that few bands have parts of two.
  const int64_t period = stage_rows % needs.row_multiple == 0 ? needs.row_multiple : stage_rows;
  const int64_t rows = std::min(stage_rows, needs.row_multiple <= wanted
                                                ? EvenPart(stage_rows, wanted, needs.row_multiple)
                                                : EvenPart(period, wanted));
  const int64_t affordable = std::max<int64_t>(kMostBytesInFlight / (rows * row_bytes), 1);
  return {rows,
          static_cast<int>(std::min<int64_t>({threads, DivideUp(stage_rows, rows), affordable}))};
}

// Gives each step its kernel. It makes one only if neither the base plan nor an earlier step has
// one that fits, so the layers of a model share theirs.
class KernelMaker {
 public:
  KernelMaker(const Plan& plan, const LoweredPlan* base, const Tuning& tuning, CompileMeter& meter)
      : plan_(plan), base_(base), tuning_(tuning), charge_(meter) {
    steps_.reserve(plan.kernel_count());
  }

  // Takes the steps in running order. The caller checks the meter.
  const LoweredStep& Add(const Step& step, int64_t most_share_rows) {
    constexpr int64_t kNanosecondsPerInstruction = 500;
    constexpr int64_t kNanosecondsToShare = 200;
    CompileMeter& meter = charge_.meter();
    meter.Spend(kNanosecondsToShare).IgnoreError();
    if (base_ != nullptr) {
      const LoweredStep& same = base_->steps[steps_.size()];
      if (same.step == &step && same.most_share_rows == most_share_rows)
        return steps_.emplace_back(same);
    }
    const auto [latest, is_new] = latest_.try_emplace(HashOf(step, most_share_rows), steps_.size());
    if (is_new) {
      charge_.Add(kGrowingBytes<decltype(latest_)::value_type>);
    } else if (const LoweredStep& twin = steps_[latest->second];
               twin.most_share_rows == most_share_rows &&
               step.IsTwinOf(*twin.step, plan_.buffers)) {
      return steps_.emplace_back(
          LoweredStep{&step, most_share_rows, twin.kernel, twin.needs, WeightReadOf(plan_, step)});
    }
    latest->second = steps_.size();
    const StepContext context{plan_, step, tuning_, most_share_rows};
    const std::shared_ptr<const Kernel> kernel =
        step.Visit([&](const auto& kind) { return MakeKernel(context, kind); });
    const Kernel::Needs needs = kernel->needs();
    meter.Hold(kernel->footprint_bytes() + 3 * kAllocationOverhead);
    meter.Spend(needs.passes * std::ssize(step.tape) * kNanosecondsPerInstruction).IgnoreError();
    return steps_.emplace_back(
        LoweredStep{&step, most_share_rows, kernel, needs, WeightReadOf(plan_, step)});
  }

  std::vector<LoweredStep> TakeSteps() && { return std::move(steps_); }

 private:
  // Twins have equal hashes.
  size_t HashOf(const Step& step, int64_t most_share_rows) const {
    size_t hash = absl::HashOf(step.shape, step.tape.size(), most_share_rows);
    for (const Access& access : step.accesses) {
      if (access.buffer == kNoBuffer) continue;
      const Buffer& buffer = plan_.buffers[access.buffer];
      hash = absl::HashOf(hash, access.layout.offset, buffer.bytes(), buffer.cell >= 0);
    }
    return hash;
  }

  const Plan& plan_;
  const LoweredPlan* const base_;
  const Tuning& tuning_;
  MemoryCharge charge_;
  std::vector<LoweredStep> steps_;
  absl::flat_hash_map<size_t, size_t> latest_;  // for each hash, an index into `steps_`
};

// Returns the seconds that the stage takes on one core.
absl::StatusOr<double> LowerStage(const Plan& plan, const Stage& stage, int threads,
                                  KernelMaker& kernels, LoweredStage& lowered,
                                  std::vector<LoweredWeight>& weights, CompileMeter& meter) {
  meter.Hold(std::ssize(stage.cell_row_bytes) * kGrowingBytes<int64_t>);
  double seconds = 0;
  RowNeeds row{.bytes = std::reduce(stage.cell_row_bytes.begin(), stage.cell_row_bytes.end())};
  int64_t ordered_bytes = 0;
  for (const BufferId id : stage.allocated) {
    if (plan.buffers[id].written_in_order) ordered_bytes += plan.buffers[id].bytes();
  }
  row.bytes += ordered_bytes / stage.rows;
  row.scattered_bytes = std::max<int64_t>(stage.written_bytes - ordered_bytes, 0) / stage.rows;
  const int64_t most_band_rows =
      std::clamp<int64_t>(kMostBandBytes / std::max<int64_t>(row.bytes, 1), 1, stage.rows);
  for (const Step& step : stage.steps) {
    const int64_t step_rows = stage.RowsOf(step);
    const LoweredStep& added = kernels.Add(step, most_band_rows * step_rows);
    const Kernel::Needs& needs = added.needs;
    meter.Hold(needs.passes * kGrowingBytes<LoweredStage::Pass>);
    HP_RETURN_IF_ERROR(meter.Spend(needs.passes));
    const size_t first_pass = lowered.passes.size();
    for (int pass = 0; pass < needs.passes; ++pass) {
      lowered.passes.push_back(
          {&step, added.kernel.get(), pass, step_rows, static_cast<float>(needs.seconds)});
    }
    if (added.weight) {
      const Kernel::Multiplication product = *added.kernel->multiplication();
      lowered.passes[first_pass + product.first_pass].weight = static_cast<int>(weights.size());
      weights.push_back({*added.weight, product.passes, needs.seconds});
      meter.Hold(kGrowingBytes<LoweredWeight>);
    }
    row.workspace_bytes = std::max(row.workspace_bytes, needs.workspace_row_bytes * step_rows);
    row.good_rows = std::max(row.good_rows, needs.good_rows / step_rows);
    row.row_multiple =
        std::max(row.row_multiple, needs.row_multiple / std::gcd(needs.row_multiple, step_rows));
    seconds += needs.seconds;
  }
  // Bands of elementwise steps start on a cache line, so that no two cores write the same one.
  const auto is_elementwise = [](const Step& step) { return step.row_rank == 0; };
  if (std::ranges::all_of(stage.steps, is_elementwise)) {
    const int64_t row_elements = stage.RowsOf(stage.steps.back());
    row.row_multiple = kCacheLineBytes / std::gcd(kCacheLineBytes, row_elements);
  }
  row.bytes += row.workspace_bytes;

  lowered.banding = BandsFor(stage.rows, row, threads);
  lowered.banding.passes = static_cast<int>(lowered.passes.size());
  lowered.slot = SlotLayout(stage, lowered.banding.rows, kCacheLineBytes);
  lowered.workspace_offset = lowered.slot.Add(row.workspace_bytes);
  return seconds;
}

}  // namespace

absl::StatusOr<LoweredPlan> Lower(const Plan& plan, const LoweredPlan* base, int threads,
                                  const Tuning& tuning, CompileMeter& meter) {
  constexpr double kSecondsPerPass = 1e-6;
  // Each LoweredStage owns three vectors.
  meter.Hold(std::ssize(plan.stages) * (kBytes<LoweredStage> + 3 * kAllocationOverhead) +
             plan.kernel_count() * kBytes<LoweredStep>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  LoweredPlan lowered{.stages = std::vector<LoweredStage>(plan.stages.size())};
  KernelMaker kernels(plan, base, tuning, meter);
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    LoweredStage& stage = lowered.stages[index];
    HP_ASSIGN_OR_RETURN(const double work, LowerStage(plan, plan.stages[index], threads, kernels,
                                                      stage, lowered.weights, meter));
    const double overhead = kSecondsPerPass * stage.banding.passes;
    lowered.seconds += work / threads + overhead;
    lowered.one_thread_seconds += work + overhead;
  }
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.cell < 0) continue;
    LoweredStage& stage = lowered.stages[buffer.first_stage];
    if (stage.banding.rows < plan.stages[buffer.first_stage].rows) continue;
    meter.Hold(kGrowingBytes<std::pair<BufferId, int64_t>>);
    stage.cell_buffers.emplace_back(id, stage.slot.cell_offset(buffer.cell));
  }
  lowered.wishes = WishesOf(plan, base != nullptr ? &base->wishes : nullptr);
  meter.Hold(HeapBytes(lowered.wishes));
  lowered.steps = std::move(kernels).TakeSteps();
  return lowered;
}

}  // namespace halfpipe::cpu
