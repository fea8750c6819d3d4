// The meaning of each operator.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

absl::StatusOr<Value> ApplyUnary(GraphBuilder& graph, Operator op, const Value& x);
absl::StatusOr<Value> ApplyBinary(GraphBuilder& graph, Operator op, const Value& a, const Value& b);
// What `a += b`, or one like it, assigns. A list grows in place, and a tensor that is no scalar
// must keep its shape.
absl::StatusOr<Value> ApplyUpdate(GraphBuilder& graph, Operator op, const Value& a, const Value& b);

}  // namespace halfpipe::language
