// Operations on integer tensors that would lose digits if they were computed in f32.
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
                                               std::span<const Value> operands,
                                               const SymShape& shape);

// `a & b`, `a | b` or `a ^ b`, by kIntAnd, kIntOr or kIntXor, on integers or bools.
absl::StatusOr<Value> Bitwise(GraphBuilder& graph, Op op, const Value& a, const Value& b);
// `~x`.
absl::StatusOr<Value> Invert(GraphBuilder& graph, const Value& x);

// Raises an integer or bool tensor to a power of 0 or more. Overflow wraps.
NodeId RaiseIntegers(GraphBuilder& graph, NodeId base, int64_t exponent);

}  // namespace halfpipe::language
