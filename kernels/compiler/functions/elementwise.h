// Promotion, broadcasting, and the operations that work element by element.
#pragma once

#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/graph/graph_builder.h"

namespace halfpipe::language {

// The type that these tensors and constants promote to together. It is bool only if all are bool,
// and never a byte.
DType CommonType(const GraphBuilder& graph, std::span<const Value> operands);

// Every operation but a move sees bytes as i32. Other types pass unchanged.
NodeId WidenBytes(GraphBuilder& graph, NodeId x);

// NumPy's broadcasting; nothing if the shapes do not fit.
std::optional<SymShape> BroadcastShapes(const SymShape& a, const SymShape& b);

// Applies an operation with float lanes to tensors and constants of any type. Constants alone give
// a constant.
absl::StatusOr<Value> Elementwise(GraphBuilder& graph, Op op, std::span<const Value> operands);

absl::StatusOr<Value> Where(GraphBuilder& graph, const Value& condition, const Value& if_true,
                            const Value& if_false);

// As ToTensor(), but also takes a list of integers.
absl::StatusOr<NodeId> ToIndices(GraphBuilder& graph, const Value& value, absl::string_view what);

absl::StatusOr<Value> Uniform(GraphBuilder& graph, std::span<const Value> arguments);

// Casts a tensor, a constant, or nested lists of constants.
absl::StatusOr<NodeId> Cast(GraphBuilder& graph, const Value& value, DType dtype);

}  // namespace halfpipe::language
