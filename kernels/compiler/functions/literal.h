// Tensors that are written out in the program.
#pragma once

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// Whether the value is a list that holds only constants, or such lists.
bool IsLiteral(const Value& value);
// The type that NumPy gives such a list, with f32 for its float64.
DType DefaultLiteralType(const Value& lists);

// Casts each constant in nested lists to `dtype`.
absl::StatusOr<NodeId> MakeLiteral(GraphBuilder& graph, const Value& lists, DType dtype);

// Stores a lane that fits the tensor's type at a row-major index.
void StoreLane(Scalar lane, int64_t index, Tensor& tensor);

}  // namespace halfpipe::language
