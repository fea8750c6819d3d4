// Numbers that are known while compiling, and 64-bit arithmetic on them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe::language {

// An integer outside i64, which only a power can start. Arithmetic on constants keeps it exact, so
// that `2**63 - 1` is an i64 again. As an output, or beside a float, it counts as a float.
struct WideInteger {
  int64_t high = 0;
  uint64_t low = 0;
};

using Constant = std::variant<bool, int64_t, double, WideInteger>;

inline bool IsReal(const Constant& constant) { return std::holds_alternative<double>(constant); }
inline bool IsWide(const Constant& constant) {
  return std::holds_alternative<WideInteger>(constant);
}

// Reads a Python number literal. Only with its sign can the lowest i64 be written.
absl::StatusOr<Constant> ParseNumber(absl::string_view text, bool negated);

std::string ToString(const Constant& constant);
double ToDouble(const Constant& constant);
// The type that it has as an output: bool, i64 or f32.
DType DefaultType(const Constant& constant);

// Rounds once to a float type; truncates and saturates a float for an integer type. Refuses an
// integer that does not fit an integer type.
absl::StatusOr<Scalar> CastConstant(const Constant& constant, DType dtype);

// `op` is one with float lanes; integers and bools keep their kind where tensors would.
absl::StatusOr<Constant> Fold(Op op, std::span<const Constant> operands);
// Python's `**`.
absl::StatusOr<Constant> Power(const Constant& base, const Constant& exponent);

// Python's range. The step is not zero.
struct Range {
  int64_t start = 0;
  int64_t stop = 0;
  int64_t step = 1;

  // Saturates.
  int64_t size() const;
};

}  // namespace halfpipe::language
