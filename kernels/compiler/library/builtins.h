// The table of the library's functions: those written in C++, and those of the prelude.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

struct Builtin {
  // One that starts with an underscore is private to the prelude.
  absl::string_view name;
  // A parameter may have other names, as in "x|a". One that starts with a star is a tuple of all
  // the remaining arguments without a name.
  std::vector<absl::string_view> parameters;
  // The default values of the last parameters.
  std::vector<Value> defaults;
  std::function<absl::StatusOr<Value>(GraphBuilder&, Arguments)> body;
  // Whether it expands into several operations. Its nodes then carry its name as their origin.
  bool composite = false;
  // Whether its time grows with the lists that it is given.
  bool walks_lists = true;
  // In place of `body`: its function in Prelude::code, and that function's first command.
  const Code::Function* definition = nullptr;
  size_t first_command = 0;
};

// Its name as a program spells it.
absl::string_view PublicName(const Builtin& builtin);
// The public functions.
std::vector<const Builtin*> AllBuiltins();
// Null if there is none.
const Builtin* FindBuiltin(absl::string_view name, bool may_be_private = false);
// The function that `x.name(...)` calls with `x` first, for a tensor `x`, or null.
const Builtin* FindMethod(absl::string_view name);
// The names that stand for a type or a constant, such as `f16`, `np.float16` and `np.pi`.
std::optional<Value> FindNamedValue(absl::string_view name);

// As in "x, axis, keepdims".
std::string SignatureOf(std::span<const absl::string_view> parameters);

// Matches a call's arguments to parameters, as Python does. `keywords` names the last arguments.
// `function` is for advice.
absl::StatusOr<std::vector<Value>> BindArguments(absl::string_view function,
                                                 std::span<const absl::string_view> parameters,
                                                 std::span<const Value> defaults,
                                                 std::span<const Value> arguments,
                                                 std::span<const absl::string_view> keywords,
                                                 CompileMeter& meter);

}  // namespace halfpipe::language
