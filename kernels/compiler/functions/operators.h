// The meaning of each operator.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

absl::StatusOr<Value> ApplyUnary(GraphBuilder& graph, Operator op, const Value& x);
absl::StatusOr<Value> ApplyBinary(GraphBuilder& graph, Operator op, const Value& a, const Value& b);
// Appends the items of `more` in place.
absl::Status ExtendList(Sequence& list, const Sequence& more);
// The value that `a += b`, or another augmented assignment, assigns. A list grows in place, and a
// tensor other than a scalar must keep its shape.
absl::StatusOr<Value> ApplyUpdate(GraphBuilder& graph, Operator op, const Value& a, const Value& b);

}  // namespace halfpipe::language
