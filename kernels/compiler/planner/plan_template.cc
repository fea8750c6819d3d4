#include "kernels/compiler/planner/plan_template.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/fuse/fuse.h"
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

absl::StatusOr<Plan> PlanTemplate::Instantiate(std::span<const int64_t> sizes,
                                               std::span<const int64_t> values,
                                               CompileMeter& meter) const {
  const auto differs = [&](const VariableStep& step) { return Differs(step, values); };
  const int64_t new_steps = std::ranges::count_if(variable_steps_, differs);
  const int step_count = base_->kernel_count();
  meter.Hold(base_->tables_bytes() + new_steps * kBytes<Step>);
  const MemoryCharge charge(meter, step_count * kBytes<StepList::value_type>);
  HP_RETURN_IF_ERROR(meter.Spend(0));

  Plan plan{.bindings = base_->bindings,
            .literals = base_->literals,
            .outputs = base_->outputs,
            .base = base_};
  plan.buffers.reserve(base_->buffers.size());
  for (const Buffer& buffer : base_->buffers) {
    plan.buffers.push_back(
        {buffer.role, buffer.index, buffer.dtype, buffer.elements, buffer.is_output});
  }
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
  plan.own_steps.reserve(new_steps);
  for (const VariableStep& step : variable_steps_) {
    if (!differs(step)) continue;
    meter.Hold(step.pattern.heap_bytes());
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(step.pattern.step)));
    steps[step.position] =
        plan.own_steps.emplace_back(StepTemplate(step.pattern).Instantiate(values));
  }
  HP_RETURN_IF_ERROR(ArrangeStages(steps, plan, meter));
  return plan;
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
  for (const VariableStep& step : variable_steps_) {
    bytes += step.pattern.heap_bytes() + HeapBytes(step.variables);
  }
  return bytes;
}

}  // namespace halfpipe
