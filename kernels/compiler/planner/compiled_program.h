// One compile of a program, and the calls that it is right for.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/expand/change_log.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/planner/plan_template.h"

namespace halfpipe {

// The sizes of all inputs are symbolic, and so are those of some resident tensors. Most of those
// are weights that never change, and tracing them all would slow every call.
class CompiledProgram {
 public:
  // A lookup of a resident tensor, with its result.
  struct Lookup {
    std::string name;
    std::optional<TensorType> type;
    bool is_variable = false;
  };

  // The first few residents that the program names are symbolic, and so are those in `changing`.
  static absl::StatusOr<CompiledProgram> Make(absl::string_view text, const InputTypes& inputs,
                                              const ResidentTypes& residents,
                                              const std::set<std::string>& changing,
                                              const Storing& storing, CompileMeter& meter);

  const PlanTemplate& plans() const { return plans_; }
  int64_t footprint_bytes() const;

  // A call's arguments for PlanTemplate::Evaluate(), or nothing if a symbolic tensor is missing or
  // has another dtype or rank. `inputs` must have the names that the compile's had.
  std::optional<std::vector<int64_t>> SizesOf(const InputTypes& inputs,
                                              const ResidentTypes& residents) const;
  // The same for `plan`, one of this compile's, once its appends have been stored.
  std::vector<int64_t> SizesAfter(const Plan& plan) const;
  bool IsBase(const std::vector<int64_t>& sizes) const { return sizes == base_sizes_; }
  // Whether the compile's lookups still give the same results, the symbolic tensors aside. Given a
  // change log, it repeats only those whose names changed since they last held. Thread-safe.
  bool LookupsHold(const ResidentTypes& residents) const;
  // The residents to make symbolic in the next compile: those that are now, and those that have
  // changed since this one.
  std::set<std::string> Changing(const ResidentTypes& residents) const;

 private:
  class Recorder;

  PlanTemplate plans_;
  std::vector<int64_t> base_sizes_;
  std::vector<Lookup> lookups_;
  // One for each lookup, and apart from them so that a scan reads few cache lines.
  std::vector<ChangeLog::NameHash> name_hashes_;
  std::vector<std::pair<std::string, bool>> prefixes_;  // and whether any name had each
  // A revision at which the lookups held. On the heap, so that the program can be moved.
  std::unique_ptr<std::atomic<uint64_t>> held_at_ =
      std::make_unique<std::atomic<uint64_t>>(ChangeLog::kNoRevision);
};

}  // namespace halfpipe
