// Operations on integer tensors that would lose digits on a way through f32.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/graph/graph_builder.h"

namespace halfpipe::language {

// Whether `op` compares an integer tensor with a float, or a bool tensor with a float constant.
bool ComparesIntegerWithFloat(const GraphBuilder& graph, Op op, std::span<const Value> operands);
// Makes such a comparison, exactly. Both operands broadcast to `shape`.
absl::StatusOr<NodeId> CompareIntegerWithFloat(GraphBuilder& graph, Op op,
                                               std::span<const Value> operands, const Shape& shape);

// Of an integer or bool tensor, wrapping. The exponent is not negative.
NodeId RaiseIntegers(GraphBuilder& graph, NodeId base, int64_t exponent);

}  // namespace halfpipe::language
