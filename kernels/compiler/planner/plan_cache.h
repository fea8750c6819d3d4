// Compiled programs by text and operand types. One compile serves all the sizes that its guards
// allow, so a call with new sizes only fills them in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/storing.h"

namespace halfpipe {

// Bounded in bytes; the least recently used program goes first. Thread-safe, and compiles outside
// its lock.
class PlanCache {
 public:
  struct Stats {
    int64_t hits = 0;     // the plan was ready
    int64_t resized = 0;  // it was made from an earlier compile at other sizes
    int64_t misses = 0;   // it was compiled
    int64_t bytes = 0;
  };

  // The last phase of a compile, in which devices derive from the plan what they run.
  using Lowering = std::function<absl::Status(const Plan&, CompileMeter&)>;

  explicit PlanCache(int64_t capacity_bytes, Lowering lower = nullptr);
  ~PlanCache();

  // An earlier compile is used only if every lookup that it made in `residents` still gives the
  // same result, sizes aside. If `residents` has a change log, it must be of the same store in all
  // calls.
  absl::StatusOr<std::shared_ptr<const Plan>> GetOrCompile(absl::string_view text,
                                                           const InputTypes& inputs,
                                                           const ResidentTypes& residents,
                                                           const CompileGuard& guard = nullptr,
                                                           const Storing& storing = {});
  // Null unless the plan is ready, or resizing it takes little time and memory.
  std::shared_ptr<const Plan> Find(absl::string_view text, const InputTypes& inputs,
                                   const ResidentTypes& residents, const Storing& storing = {});
  // Readies the plan for the call that is likely to follow one that appended: `plan` again, with
  // each binding that an output extends at that output's size. It does no more work than Find().
  void ResizeAhead(const Plan& plan);
  Stats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfpipe
