// The table of built-in functions.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// One for each parameter, in order.
using Arguments = std::span<const Value>;

struct Builtin {
  absl::string_view name;
  std::vector<absl::string_view> parameters;
  // The default values of the last parameters.
  std::vector<Value> defaults;
  std::function<absl::StatusOr<Value>(GraphBuilder&, Arguments)> body;
  // Whether it expands into several operations. Its nodes then carry its name as their origin.
  bool composite = false;
};

std::span<const Builtin> AllBuiltins();
// Null if there is none.
const Builtin* FindBuiltin(absl::string_view name);

// Advice for a name that NumPy or PyTorch has and the language spells otherwise, or nothing.
absl::string_view AdviceForFunction(absl::string_view name);
// The same for `x.name(...)`, as the end of an error message. It is the parser's MethodAdvice.
std::string AdviceForMethod(absl::string_view name);

// Matches a call's arguments to parameters, as Python does. `keywords` names the last arguments.
absl::StatusOr<std::vector<Value>> BindArguments(std::span<const absl::string_view> parameters,
                                                 std::span<const Value> defaults,
                                                 std::span<const Value> arguments,
                                                 std::span<const absl::string_view> keywords);

}  // namespace halfpipe::language
