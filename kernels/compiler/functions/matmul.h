// The `@` operator.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// NumPy's matmul, on tensors of any type.
absl::StatusOr<Value> Matmul(GraphBuilder& graph, const Value& a, const Value& b);

}  // namespace halfpipe::language
