// Constant folding that keeps track of the sizes that a constant comes from. So `arange(P, P + S)`
// and `x / sqrt(N)` compile once for all sizes.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// As Value::bits(). `constant` is not wide.
int64_t BitsOfConstant(const Constant& constant);

// The operands are constants. The result is a bool if `dtype` is bool, a float if any operand is
// one, and otherwise not a bool.
absl::StatusOr<Value> FoldAs(DType dtype, Op op, std::span<const Value> operands);
// The same rule for `chosen`, which is one of `operands`.
Value ChooseAs(DType dtype, const Value& chosen, std::span<const Value> operands);
// Python's `**` on two constants.
absl::StatusOr<Value> FoldPower(const Value& base, const Value& exponent);

// CastConstant(), with the result as in Node::constant.
absl::StatusOr<SymInt> CastToLane(const Value& constant, DType dtype);

}  // namespace halfpipe::language
