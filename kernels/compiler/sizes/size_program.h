// The arithmetic that a compile did on tensor sizes, and what it assumed about the results.
// Replaying it tells whether a compiled program is also right at other sizes, and gives the numbers
// that its plan has there.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

namespace halfpipe {

// A pure function of up to three sizes and a fixed parameter. It gives nothing where the compile
// would have taken another path, as it would on an overflow or a division by zero.
using SizeFormula = std::optional<int64_t> (*)(int64_t a, int64_t b, int64_t c, int parameter);

struct SizeProgram {
  // One integer. Without a formula it is an argument of the program or a constant.
  struct Variable {
    SizeFormula formula = nullptr;
    int64_t traced = 0;  // its value in the compile
    // The indices of earlier variables.
    std::array<int32_t, 3> operands = {};
    int32_t parameter = 0;
    bool is_argument = false;
    // A guard: the compile relied on this very value.
    bool is_guarded = false;
  };

  std::vector<Variable> variables;

  // The value of every variable, or nothing if a guard fails.
  std::optional<std::vector<int64_t>> Evaluate(std::span<const int64_t> arguments) const;
};

// Until a plan is instantiated, a placeholder stands in each field that depends on a variable. No
// size, stride or offset comes near these values.
inline constexpr int64_t kFirstPlaceholder = std::numeric_limits<int64_t>::min();

constexpr int64_t PlaceholderFor(int32_t variable) { return kFirstPlaceholder + variable; }
constexpr bool IsPlaceholder(int64_t field) {
  return field <= PlaceholderFor(std::numeric_limits<int32_t>::max());
}
constexpr int32_t VariableOf(int64_t placeholder) {
  return static_cast<int32_t>(placeholder - kFirstPlaceholder);
}

}  // namespace halfpipe
