#include "kernels/compiler/planner/step_template.h"

#include <algorithm>
#include <utility>

#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

std::vector<int32_t> StepTemplate::Variables() {
  std::vector<int32_t> variables;
  const auto add = [&](int32_t variable) {
    if (std::ranges::find(variables, variable) == variables.end()) variables.push_back(variable);
  };
  step.ForEachSize([&](int64_t size) {
    if (IsPlaceholder(size)) add(VariableOf(size));
  });
  for (const VariableConstant& constant : constants) add(constant.variable);
  return variables;
}

Step StepTemplate::Instantiate(std::span<const int64_t> values) && {
  step.ForEachSize([&](int64_t& size) { size = Resolve(size, values); });
  for (const VariableConstant& constant : constants) {
    step.constants[constant.index] = ScalarOf(values[constant.variable], constant.lane);
  }
  step.MarkPerRow();
  step.MergeAxes();
  return std::move(step);
}

int64_t StepTemplate::heap_bytes() const { return step.heap_bytes() + HeapBytes(constants); }

}  // namespace halfpipe
