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

using Constant = std::variant<bool, int64_t, double>;

// Reads a Python number literal. Only with its sign can the lowest i64 be written.
absl::StatusOr<Constant> ParseNumber(absl::string_view text, bool negated);

std::string ToString(const Constant& constant);
double ToDouble(const Constant& constant);
// The type that it has as an output: bool, i64 or f32.
DType DefaultType(const Constant& constant);

// Rounds once to a float type; truncates and saturates a float for an integer type. Refuses an
// integer that does not fit i32.
absl::StatusOr<Scalar> CastConstant(const Constant& constant, DType dtype);

// `op` is one with float lanes; integers and bools keep their kind where tensors would.
absl::StatusOr<Constant> Fold(Op op, std::span<const Constant> operands);
// Python's `**`, `//` and `%`.
absl::StatusOr<Constant> Power(const Constant& base, const Constant& exponent);
absl::StatusOr<Constant> FloorDivide(int64_t a, int64_t b);
absl::StatusOr<Constant> Modulo(int64_t a, int64_t b);

// Python's range. The step is not zero.
struct Range {
  int64_t start = 0;
  int64_t stop = 0;
  int64_t step = 1;

  // Saturates.
  int64_t size() const;
};

}  // namespace halfpipe::language
