// Numbers that are known at compile time, and constant folding.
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

// An integer outside i64. Only `**` can produce one from ordinary integers. Arithmetic on constants
// keeps it exact, so that `2**63 - 1` is an i64 again. As an output, or combined with a float, it
// counts as a float.
struct WideInteger {
  int64_t high = 0;
  uint64_t low = 0;
};

using Constant = std::variant<bool, int64_t, double, WideInteger>;

inline bool IsReal(const Constant& constant) { return std::holds_alternative<double>(constant); }
inline bool IsWide(const Constant& constant) {
  return std::holds_alternative<WideInteger>(constant);
}

// Reads a Python number literal. `negated` is part of it because 2**63 fits i64 only when negated.
absl::StatusOr<Constant> ParseNumber(absl::string_view text, bool negated);

std::string ToString(const Constant& constant);
double ToDouble(const Constant& constant);
// The type that a constant has as an output: bool, i64 or f32.
DType DefaultType(const Constant& constant);

// Rounds once to a float type; truncates and saturates a float for an integer type. Refuses an
// integer that does not fit an integer type.
absl::StatusOr<Scalar> CastConstant(const Constant& constant, DType dtype);

// Applies an operation on float lanes, by its definitions in op.h. A predicate gives a bool.
// Integers and bools give an integer if the operation keeps integers, and all else gives a double.
absl::StatusOr<Constant> Fold(Op op, std::span<const Constant> operands);
// Python's `**`.
absl::StatusOr<Constant> Power(const Constant& base, const Constant& exponent);

// Python's range. The step is not zero.
struct Range {
  int64_t start = 0;
  int64_t stop = 0;
  int64_t step = 1;

  // The number of values, capped at the largest i64.
  int64_t size() const;
};

}  // namespace halfpipe::language
