// A step whose sizes are not yet filled in.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/compiler/plan/step.h"

namespace halfpipe {

// `value` itself, or for a placeholder, the one of `values` that it stands for.
inline int64_t Resolve(int64_t value, std::span<const int64_t> values) {
  return IsPlaceholder(value) ? values[VariableOf(value)] : value;
}

struct StepTemplate {
  // A constant of the tape that is computed from sizes. It is listed apart from the other
  // placeholders, because a constant may have any bits.
  struct VariableConstant {
    int index = 0;  // into LoopNest::constants
    Lane lane = Lane::kFloat;
    int32_t variable = 0;
  };

  // Its sizes may be placeholders, so its axes are not merged yet.
  Step step;
  std::vector<VariableConstant> constants;

  // The variables of the SizeProgram that the step depends on, each once.
  std::vector<int32_t> Variables();
  // The step at these `values` of all variables.
  Step Instantiate(std::span<const int64_t> values) &&;
  int64_t heap_bytes() const;
};

}  // namespace halfpipe
