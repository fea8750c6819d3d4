// Tensors that are written out in the program.
#pragma once

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// Casts each constant in nested lists to `dtype`.
absl::StatusOr<NodeId> MakeLiteral(GraphBuilder& graph, const Value& lists, DType dtype);

// Stores a lane that fits the tensor's type at a row-major index.
void StoreLane(Scalar lane, int64_t index, Tensor& tensor);

}  // namespace halfpipe::language
