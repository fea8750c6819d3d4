#include "kernels/compiler/planner/stack.h"

#include <functional>
#include <utility>

#include "kernels/compiler/planner/stages.h"

namespace halfpipe {
namespace {

void Prepend(Shape& shape, int64_t value) { shape.insert(shape.begin(), value); }

}  // namespace

Plan StackPlan(const Plan& plan, const std::vector<bool>& shared, int64_t count) {
  Plan stacked{.bindings = plan.bindings, .literals = plan.literals, .outputs = plan.outputs};
  for (Plan::Output& output : stacked.outputs) Prepend(output.type.shape, count);

  std::vector<int64_t> call_strides;
  for (const Buffer& buffer : plan.buffers) {
    const bool is_binding = buffer.role == Buffer::Role::kBinding;
    const bool stacks = is_binding ? !shared[buffer.index] : buffer.role == Buffer::Role::kComputed;
    if (is_binding && stacks) Prepend(stacked.bindings[buffer.index].type.shape, count);
    call_strides.push_back(stacks ? buffer.elements : 0);
    stacked.buffers.push_back({buffer.role, buffer.index, buffer.dtype,
                               buffer.elements * (stacks ? count : 1), buffer.is_output});
  }

  for (const Stage& stage : plan.stages) {
    for (Step step : stage.steps) {
      Prepend(step.shape, count);
      for (Access& access : step.accesses) {
        Prepend(access.layout.strides,
                access.buffer == kNoBuffer ? 0 : call_strides[access.buffer]);
      }
      step.MergeAxes();  // with shared weights, the calls become more rows of one product
      stacked.own_steps.push_back(std::move(step));
    }
  }
  CompileMeter unguarded;
  const std::vector<std::reference_wrapper<const Step>> steps(stacked.own_steps.begin(),
                                                              stacked.own_steps.end());
  ArrangeStages(steps, stacked, unguarded).IgnoreError();
  return stacked;
}

}  // namespace halfpipe
