#include "kernels/compiler/sizes/size_program.h"

#include "kernels/base/check.h"

namespace halfpipe {

std::optional<std::vector<int64_t>> SizeProgram::Evaluate(
    std::span<const int64_t> arguments) const {
  std::vector<int64_t> values;
  values.reserve(variables.size());
  for (const Variable& variable : variables) {
    std::optional<int64_t> value = variable.traced;
    if (variable.formula != nullptr) {
      const auto [a, b, c] = variable.operands;
      value = variable.formula(values[a], values[b], values[c], variable.parameter);
    } else if (variable.is_argument) {
      value = arguments.front();
      arguments = arguments.subspan(1);
    }
    if (!value || (variable.is_guarded && *value != variable.traced)) return std::nullopt;
    values.push_back(*value);
  }
  HP_DCHECK(arguments.empty());
  return values;
}

}  // namespace halfpipe
