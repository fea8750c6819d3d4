// The definitions in the table of operations, which are more precise than any lane. Constant
// folding, the 16-bit tables and the tests' reference values use them.
#pragma once

#include <optional>

#include "absl/numeric/int128.h"
#include "kernels/ops/op.h"

namespace halfpipe {

// In both, `op` is an operation on float lanes, and operands past its arity are ignored.

// The `real` column. A predicate gives 0 or 1.
double EvaluateInDouble(Op op, double a, double b = 0, double c = 0);

// The `integer` column, or nothing if the row has none. The result must fit 128 bits, and a divisor
// must not be zero.
std::optional<absl::int128> EvaluateInInt128(Op op, absl::int128 a, absl::int128 b = 0,
                                             absl::int128 c = 0);

}  // namespace halfpipe
