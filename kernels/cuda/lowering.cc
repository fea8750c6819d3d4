#include "kernels/cuda/lowering.h"

#include <set>
#include <utility>

#include "kernels/base/status_macros.h"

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

absl::Status AddStage(const Plan& plan, const Stage& stage, Sources& sources, LoweredPlan& lowered,
                      CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerInstruction = 1500;
  meter.Hold(kGrowingBytes<LoweredStage> + kAllocationOverhead +
             std::ssize(stage.steps) * kBytes<std::unique_ptr<StepKernel>>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  LoweredStage& result = lowered.stages.emplace_back();
  result.kernels.reserve(stage.steps.size());
  for (const Step& step : stage.steps) {
    const StepKernel& kernel = *result.kernels.emplace_back(
        step.Visit([&](const auto& kind) { return MakeKernel({plan.buffers, step}, kind); }));
    for (const std::string* source : kernel.sources()) sources.Add(*source);
    meter.Hold(kernel.footprint_bytes() + kAllocationOverhead);
    HP_RETURN_IF_ERROR(meter.Spend(std::ssize(step.tape) * kNanosecondsPerInstruction));
    const Work work = kernel.work();
    lowered.work += work;
    result.map_elements += work.map_elements;
    if (step.Has(Instruction::Kind::kGather)) result.gathers = true;
  }
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan) {
  CompileMeter unguarded;
  return Lower(plan, unguarded);
}

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, CompileMeter& meter) {
  static constexpr char kOwner = 0;
  return plan.memo.GetOrMake<LoweredPlan>(&kOwner, [&]() -> std::shared_ptr<LoweredPlan> {
    auto lowered = std::make_shared<LoweredPlan>();
    Sources sources(meter);
    for (const Stage& stage : plan.stages) {
      if (!AddStage(plan, stage, sources, *lowered, meter).ok()) return nullptr;
    }
    lowered->sources = sources.Take();
    return lowered;
  });
}

}  // namespace halfpipe::cuda
