// Compiled plans by program text and operand types.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// Bounded in bytes; the least recently used plan goes first. Thread-safe, and compiles outside
// its lock.
class PlanCache {
 public:
  struct Stats {
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t bytes = 0;
  };

  // The last phase of a compile, in which devices derive from the plan what they run.
  using Lowering = std::function<absl::Status(const Plan&, CompileMeter&)>;

  explicit PlanCache(int64_t capacity_bytes, Lowering lower = nullptr);
  ~PlanCache();

  // A cached plan is used only if every lookup that its compile made in `residents` still gives the
  // same result.
  absl::StatusOr<std::shared_ptr<const Plan>> GetOrCompile(absl::string_view text,
                                                           const InputTypes& inputs,
                                                           const ResidentTypes& residents,
                                                           const CompileGuard& guard = nullptr);
  // Null unless GetOrCompile() would return without compiling.
  std::shared_ptr<const Plan> Find(absl::string_view text, const InputTypes& inputs,
                                   const ResidentTypes& residents);
  Stats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfpipe
