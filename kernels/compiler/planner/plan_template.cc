#include "kernels/compiler/planner/plan_template.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/fuse/fuse.h"
#include "kernels/compiler/planner/simplify/live_nodes.h"
#include "kernels/compiler/planner/simplify/simplify.h"
#include "kernels/compiler/planner/stages.h"

namespace halfpipe {
namespace {

using StepList = std::vector<std::reference_wrapper<const Step>>;

// The buffers of bindings are left out, since those follow from the bindings' types.
void ForEachSizeOutsideSteps(Plan& plan, SizeVisitor visit) {
  for (Buffer& buffer : std::span(plan.buffers).subspan(plan.bindings.size())) {
    visit(buffer.elements);
  }
  for (Plan::Output& output : plan.outputs) {
    std::ranges::for_each(output.type.shape, visit);
    visit(output.prefix_elements);
  }
}

}  // namespace

// The outline of a resized plan that is no longer used, for the next resize to fill in. A program
// that appends needs a new plan for each call, and copying a model's outline, with hundreds of
// names and lists of readers, would be much of that work. Thread-safe.
class PlanTemplate::Spare {
 public:
  // Null if there is none.
  std::unique_ptr<Plan> Take() {
    const MutexLock lock(mutex_);
    return std::move(plan_);
  }

  // `plan` must have the base plan's stages.
  void Put(std::unique_ptr<Plan> plan) {
    plan->memo = {};  // first, since lowerings point to the steps
    plan->lowered_bytes = 0;
    plan->own_steps = std::vector<Step>();
    const MutexLock lock(mutex_);
    if (plan_ == nullptr) plan_.swap(plan);
  }

 private:
  Mutex mutex_;
  std::unique_ptr<Plan> plan_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<PlanTemplate> PlanTemplate::Make(Graph graph, SizeTrace& trace,
                                                const Storing& storing, const Tactics& tactics,
                                                CompileMeter& meter) {
  HP_RETURN_IF_ERROR(Simplify(graph, storing, tactics, meter));
  PlanTemplate made;
  made.variable_bindings_ = std::move(graph.variable_bindings);
  made.base_ = std::make_shared<Plan>(
      Plan{.bindings = std::move(graph.bindings), .literals = std::move(graph.literals)});
  Plan& plan = *made.base_;
  HP_ASSIGN_OR_RETURN(std::vector<StepTemplate> steps, Fuse(graph, tactics, plan, meter));
  HP_RETURN_IF_ERROR(FreeNodes(graph.nodes, meter));

  made.program_ = trace.TakeProgram();
  meter.Hold((std::ssize(plan.buffers) + std::ssize(plan.outputs) * kMaxRank) *
             kGrowingBytes<int64_t>);
  const MemoryCharge charge(meter, std::ssize(made.program_.variables) * kBytes<int64_t>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  std::vector<int64_t> values(made.program_.variables.size());
  std::ranges::transform(made.program_.variables, values.begin(), &SizeProgram::Variable::traced);
  ForEachSizeOutsideSteps(plan, [&](int64_t size) { made.other_sizes_.push_back(size); });
  made.ResolveSizes(values, plan);
  HP_RETURN_IF_ERROR(made.AddSteps(std::move(steps), values, meter));
  made.outline_bytes_ = plan.outline_bytes();
  const auto appends = [](const Plan::Output& output) { return output.prefix != kNoBuffer; };
  if (std::ranges::any_of(plan.outputs, appends)) made.spare_ = std::make_shared<Spare>();
  return made;
}

absl::Status PlanTemplate::AddSteps(std::vector<StepTemplate> steps,
                                    std::span<const int64_t> values, CompileMeter& meter) {
  Plan& plan = *base_;
  meter.Hold(std::ssize(steps) * kBytes<Step>);
  const MemoryCharge charge(
      meter, std::ssize(steps) * (kGrowingBytes<int> + kBytes<int> + kBytes<StepList::value_type>));
  HP_RETURN_IF_ERROR(meter.Spend(0));
  plan.own_steps.reserve(steps.size());
  for (StepTemplate& step : steps) {
    if (std::vector<int32_t> variables = step.Variables(); !variables.empty()) {
      meter.Hold(kGrowingBytes<VariableStep> + step.heap_bytes() + HeapBytes(variables));
      HP_RETURN_IF_ERROR(meter.Spend(0));
      variable_steps_.push_back(
          {step, std::move(variables), static_cast<int>(plan.own_steps.size())});
    }
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(step.step)));
    plan.own_steps.push_back(std::move(step).Instantiate(values));
  }
  meter.Release(std::ssize(steps) * kBytes<StepTemplate>);
  steps = std::vector<StepTemplate>();

  HP_ASSIGN_OR_RETURN(const std::vector<int> order, RunningOrder(plan, meter));
  StepList ordered;
  ordered.reserve(order.size());
  std::vector<int> positions(plan.own_steps.size(), -1);
  for (const int index : order) {
    positions[index] = static_cast<int>(ordered.size());
    ordered.emplace_back(plan.own_steps[index]);
  }
  for (VariableStep& step : variable_steps_) step.position = positions[step.position];
  std::erase_if(variable_steps_, [](const VariableStep& step) { return step.position < 0; });
  return ArrangeStages(ordered, plan, meter);
}

void PlanTemplate::ResolveSizes(std::span<const int64_t> values, Plan& plan) const {
  auto next = other_sizes_.begin();
  ForEachSizeOutsideSteps(plan, [&](int64_t& size) { size = Resolve(*next++, values); });
}

bool PlanTemplate::Differs(const VariableStep& step, std::span<const int64_t> values) const {
  return std::ranges::any_of(step.variables, [&](int32_t variable) {
    return values[variable] != program_.variables[variable].traced;
  });
}

absl::StatusOr<std::shared_ptr<Plan>> PlanTemplate::Instantiate(std::span<const int64_t> sizes,
                                                                std::span<const int64_t> values,
                                                                CompileMeter& meter) const {
  const auto differs = [&](const VariableStep& step) { return Differs(step, values); };
  const int64_t new_steps = std::ranges::count_if(variable_steps_, differs);
  const int step_count = base_->kernel_count();
  meter.Hold(outline_bytes_ + new_steps * kBytes<Step>);
  const MemoryCharge charge(meter, step_count * kBytes<StepList::value_type>);
  HP_RETURN_IF_ERROR(meter.Spend(0));

  std::unique_ptr<Plan> owner = spare_ != nullptr ? spare_->Take() : nullptr;
  if (owner == nullptr) {
    owner = std::make_unique<Plan>(Plan{.bindings = base_->bindings,
                                        .literals = base_->literals,
                                        .buffers = base_->buffers,
                                        .outputs = base_->outputs,
                                        .base = base_});
  }
  Plan& plan = *owner;
  for (const int index : variable_bindings_) {
    TensorType& type = plan.bindings[index].type;
    std::ranges::copy(sizes.first(type.shape.size()), type.shape.begin());
    sizes = sizes.subspan(type.shape.size());
    plan.buffers[index].elements = type.elements();
  }
  ResolveSizes(values, plan);

  StepList steps;
  steps.reserve(step_count);
  for (const Stage& stage : base_->stages) {
    steps.insert(steps.end(), stage.steps.begin(), stage.steps.end());
  }
  // A cache that gains a row changes no temporary, and so no stage.
  bool same_stages =
      std::ranges::equal(plan.buffers, base_->buffers, [](const Buffer& a, const Buffer& b) {
        return a.role != Buffer::Role::kComputed || a.elements == b.elements;
      });
  plan.own_steps.reserve(new_steps);
  for (const VariableStep& step : variable_steps_) {
    if (!differs(step)) continue;
    meter.Hold(step.pattern.heap_bytes());
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(step.pattern.step)));
    const Step& made = plan.own_steps.emplace_back(StepTemplate(step.pattern).Instantiate(values));
    same_stages = same_stages && StagesAlike(made, steps[step.position], plan.buffers);
    steps[step.position] = made;
  }
  if (!same_stages) {
    for (Buffer& buffer : plan.buffers) {
      buffer = {buffer.role, buffer.index, buffer.dtype, buffer.elements, buffer.is_output};
    }
    plan.stages.clear();
    HP_RETURN_IF_ERROR(ArrangeStages(steps, plan, meter));
    return std::shared_ptr<Plan>(std::move(owner));
  }
  if (plan.stages.empty()) plan.stages = base_->stages;
  auto next = steps.begin();
  for (Stage& stage : plan.stages) {
    for (std::reference_wrapper<const Step>& step : stage.steps) step = *next++;
  }
  if (kDebugChecks) {
    for (const Step& step : steps) step.Verify(plan.buffers);
  }
  return std::shared_ptr<Plan>(owner.release(), [weak = std::weak_ptr(spare_)](Plan* unused) {
    std::unique_ptr<Plan> outline(unused);
    if (const std::shared_ptr<Spare> spare = weak.lock()) spare->Put(std::move(outline));
  });
}

int64_t PlanTemplate::NanosecondsToEvaluate() const {
  constexpr int64_t kNanosecondsPerVariable = 5;
  return std::ssize(program_.variables) * kNanosecondsPerVariable;
}

int64_t PlanTemplate::NanosecondsToInstantiate(std::span<const int64_t> values) const {
  constexpr int64_t kNanosecondsPerBuffer = 100;
  constexpr int64_t kNanosecondsPerStep = 300;
  constexpr int64_t kNanosecondsPerNewInstruction = 500;
  int64_t nanoseconds = std::ssize(base_->buffers) * kNanosecondsPerBuffer +
                        std::ssize(base_->own_steps) * kNanosecondsPerStep;
  for (const VariableStep& step : variable_steps_) {
    if (!Differs(step, values)) continue;
    nanoseconds += std::ssize(step.pattern.step.tape) * kNanosecondsPerNewInstruction;
  }
  return nanoseconds;
}

int64_t PlanTemplate::footprint_bytes() const {
  int64_t bytes = HeapBytes(variable_bindings_) + HeapBytes(program_.variables) +
                  HeapBytes(variable_steps_) + HeapBytes(other_sizes_);
  if (spare_ != nullptr) bytes += kBytes<Spare> + kAllocationOverhead + outline_bytes_;
  for (const VariableStep& step : variable_steps_) {
    bytes += step.pattern.heap_bytes() + HeapBytes(step.variables);
  }
  return bytes;
}

}  // namespace halfpipe
