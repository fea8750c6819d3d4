// A program that is compiled for all the sizes that pass its guards.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/step_template.h"
#include "kernels/compiler/planner/storing.h"
#include "kernels/compiler/planner/tactics.h"
#include "kernels/compiler/sizes/size_trace.h"

namespace halfpipe {

// It has the plan at the compile's own sizes, and what is needed to derive others from that. Only
// the steps whose sizes differ are made anew, and fusion is not repeated. Stages are cut again
// if a temporary changes its size, since memory use depends on them.
class PlanTemplate {
 public:
  // Drops unused work, fuses the rest and groups it into stages, in time linear in the graph. It
  // ends the `trace` that the graph's sizes belong to, and fails only if the meter does. On entry
  // `meter` is charged with the graph's memory, and on return with the template's.
  static absl::StatusOr<PlanTemplate> Make(Graph graph, SizeTrace& trace, const Storing& storing,
                                           const Tactics& tactics, CompileMeter& meter);

  const std::shared_ptr<Plan>& base() const { return base_; }
  // The bindings whose shapes may differ from those in base(), though not in rank.
  const std::vector<int>& variable_bindings() const { return variable_bindings_; }
  // The memory that it takes besides base().
  int64_t footprint_bytes() const;

  // `sizes` are the shapes of the variable bindings, one after another. Returns the values that
  // Instantiate() takes, or nothing if a guard fails.
  std::optional<std::vector<int64_t>> Evaluate(std::span<const int64_t> sizes) const {
    return program_.Evaluate(sizes);
  }
  // Thread-safe. The plan may outlive the template.
  absl::StatusOr<std::shared_ptr<Plan>> Instantiate(std::span<const int64_t> sizes,
                                                    std::span<const int64_t> values,
                                                    CompileMeter& meter) const;

  // Rough times, the second with lowering included.
  int64_t NanosecondsToEvaluate() const;
  int64_t NanosecondsToInstantiate(std::span<const int64_t> values) const;

 private:
  class Spare;
  struct VariableStep {
    StepTemplate pattern;
    std::vector<int32_t> variables;
    int position = 0;  // in running order
  };

  absl::Status AddSteps(std::vector<StepTemplate> steps, std::span<const int64_t> values,
                        CompileMeter& meter);
  bool Differs(const VariableStep& step, std::span<const int64_t> values) const;
  void ResolveSizes(std::span<const int64_t> values, Plan& plan) const;

  std::shared_ptr<Plan> base_;
  int64_t outline_bytes_ = 0;     // of `base_`
  std::shared_ptr<Spare> spare_;  // null unless the program appends
  std::vector<int> variable_bindings_;
  SizeProgram program_;
  std::vector<VariableStep> variable_steps_;
  // The sizes in the plan's buffers and outputs, in the order of ForEachSizeOutsideSteps().
  std::vector<int64_t> other_sizes_;
};

}  // namespace halfpipe
