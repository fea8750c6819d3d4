// The meaning of each operator.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/program/code.h"
#include "kernels/program/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> ApplyUnary(GraphBuilder& graph, Operator op, const Value& x);
absl::StatusOr<Value> ApplyBinary(GraphBuilder& graph, Operator op, const Value& a, const Value& b);

}  // namespace halfpipe::language
