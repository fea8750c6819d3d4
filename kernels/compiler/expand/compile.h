// Program text to a Graph.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/sizes/size_trace.h"

namespace halfpipe {

class ChangeLog;

using InputTypes = std::map<std::string, TensorType>;

// The resident tensors as one call sees them. Answers do not change while it compiles.
class ResidentTypes {
 public:
  virtual ~ResidentTypes() = default;

  virtual std::optional<TensorType> Find(absl::string_view name) const = 0;
  // Whether any name starts with `prefix`.
  virtual bool HasPrefix(absl::string_view prefix) const = 0;
  // Visits names in order, for suggestions, until `visit` returns false.
  virtual void ForEachName(absl::string_view prefix,
                           const std::function<bool(absl::string_view)>& visit) const = 0;
  // The changes that led to these tensors, or null if that is not known.
  virtual const ChangeLog* change_log() const { return nullptr; }
};

// Which tensors a compile treats as changing in size, and where it records what follows from that.
// The graph must not outlive the trace.
struct VariableSizes {
  SizeTrace* trace = nullptr;
  std::function<bool(const Binding&)> includes;
};

// Fails with INVALID_ARGUMENT or NOT_FOUND and a message of at most 2 KiB that points at the
// source. An input that the program does not name is no error here: it is not among the bindings.
absl::StatusOr<Graph> Compile(absl::string_view text, const InputTypes& inputs,
                              const ResidentTypes& residents);
// The same, but may also fail with the error of the meter's guard. The graph's memory stays charged
// to the meter.
absl::StatusOr<Graph> Compile(absl::string_view text, const InputTypes& inputs,
                              const ResidentTypes& residents, CompileMeter& meter,
                              const VariableSizes& variable = {});

// The "line:column" that an error of Compile() points at, or "" for any other status. Unlike the
// message it holds nothing of the program, so it is safe to log.
std::string PositionOf(const absl::Status& error);

}  // namespace halfpipe
