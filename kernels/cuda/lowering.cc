#include "kernels/cuda/lowering.h"

#include <array>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/product_step.h"
#include "kernels/cuda/steps/matmul/sibling_products.h"

namespace halfpipe::cuda {
namespace {

// The overhead of one node of a std::set.
constexpr int64_t kTreeNodeBytes = 32 + kAllocationOverhead;

// The distinct sources of a plan.
class Sources {
 public:
  explicit Sources(CompileMeter& meter) : meter_(meter) {}

  void Add(const std::string& source) {
    if (!sources_.insert(source).second) return;
    meter_.Hold(kTreeNodeBytes + kGrowingBytes<std::string> + std::ssize(source) +
                kAllocationOverhead);
  }

  std::vector<std::string> Take() {
    std::vector<std::string> all;
    while (!sources_.empty()) all.push_back(std::move(sources_.extract(sources_.begin()).value()));
    return all;
  }

 private:
  CompileMeter& meter_;
  std::set<std::string> sources_;
};

// The kernels of a base plan, by their steps.
using SharedKernels = absl::flat_hash_map<const Step*, std::shared_ptr<const StepKernel>>;

SharedKernels KernelsOf(const Plan& plan, const LoweredPlan& lowered) {
  SharedKernels kernels(plan.own_steps.size());
  for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
    for (size_t step = 0; step < plan.stages[stage].steps.size(); ++step) {
      kernels.emplace(&plan.stages[stage].steps[step].get(), lowered.stages[stage].kernels[step]);
    }
  }
  return kernels;
}

absl::Status AddStage(const Plan& plan, FastPaths fast_paths, const Stage& stage,
                      const SharedKernels& shared, Sources& sources, LoweredPlan& lowered,
                      CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerInstruction = 1500;
  meter.Hold(kGrowingBytes<LoweredStage> + kAllocationOverhead + kAllocationOverhead +
             2 * std::ssize(stage.steps) * kBytes<std::shared_ptr<StepKernel>>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  LoweredStage& result = lowered.stages.emplace_back();
  result.kernels.reserve(stage.steps.size());
  for (const Step& step : stage.steps) {
    if (const auto found = shared.find(&step); found != shared.end()) {
      result.kernels.push_back(found->second);
    } else {
      result.kernels.push_back(step.Visit(
          [&](const auto& kind) { return MakeKernel({plan.buffers, step, fast_paths}, kind); }));
      meter.Hold(result.kernels.back()->footprint_bytes() + 3 * kAllocationOverhead);
    }
    const StepKernel& kernel = *result.kernels.back();
    for (const std::string* source : kernel.sources()) sources.Add(*source);
    HP_RETURN_IF_ERROR(meter.Spend(std::ssize(step.tape) * kNanosecondsPerInstruction));
    const Work work = kernel.work();
    lowered.work += work;
    result.work += work;
    if (step.Has(Instruction::Kind::kGather) || std::holds_alternative<ScatterStep>(step.kind)) {
      result.gathers = true;
    }
  }
  result.queue.reserve(stage.steps.size());
  for (std::span rest = result.kernels; !rest.empty();
       rest = rest.subspan(result.queue.back()->step_count())) {
    const std::shared_ptr<const StepKernel> siblings = MakeSiblingKernel(plan.buffers, rest);
    result.queue.push_back(siblings != nullptr ? siblings : rest.front());
    if (siblings == nullptr) continue;
    meter.Hold(siblings->footprint_bytes() + 3 * kAllocationOverhead);
    sources.Add(*siblings->sources().front());
    HP_RETURN_IF_ERROR(
        meter.Spend(std::ssize(rest.front()->product()->nest().tape) * kNanosecondsPerInstruction));
  }
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, FastPaths fast_paths) {
  CompileMeter unguarded;
  return Lower(plan, fast_paths, unguarded);
}

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, FastPaths fast_paths,
                                         CompileMeter& meter) {
  static constexpr std::array<char, 1 << kFastPathCount> kOwners = {};
  return plan.memo.GetOrMake<LoweredPlan>(
      &kOwners[fast_paths.bits()], [&]() -> std::shared_ptr<LoweredPlan> {
        auto lowered = std::make_shared<LoweredPlan>();
        const auto base = plan.base != nullptr ? Lower(*plan.base, fast_paths, meter) : nullptr;
        const SharedKernels shared =
            base != nullptr ? KernelsOf(*plan.base, *base) : SharedKernels();
        lowered->times_passed_over =
            base != nullptr ? base->times_passed_over : std::make_shared<std::atomic<int64_t>>(0);
        Sources sources(meter);
        for (const Stage& stage : plan.stages) {
          if (!AddStage(plan, fast_paths, stage, shared, sources, *lowered, meter).ok())
            return nullptr;
        }
        lowered->sources = sources.Take();
        return lowered;
      });
}

}  // namespace halfpipe::cuda
