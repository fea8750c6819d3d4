// Promotion, broadcasting, and the operations that work element by element.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/graph/graph_builder.h"

namespace halfpipe::language {

// The type that tensors of these two types promote to.
DType JoinTypes(DType a, DType b);
// The type that these tensors and constants promote to together. It is bool only if all are bool,
// and never a byte.
DType CommonType(const GraphBuilder& graph, std::span<const Value> operands);

// Every operation but a move sees bytes as i32. Other types pass unchanged.
NodeId WidenBytes(GraphBuilder& graph, NodeId x);

// NumPy's broadcasting; nothing if the shapes do not fit.
std::optional<SymShape> BroadcastShapes(const SymShape& a, const SymShape& b);

// Turns each list of constants into a tensor, as NumPy does with an operand.
absl::StatusOr<std::vector<Value>> ListsToTensors(GraphBuilder& graph, Arguments operands);

// Broadcasts tensors and constants together, and promotes them to `dtype`. With `rounded`, as for a
// comparison, a 16-bit tensor is first rounded to its own type, and a constant to `dtype`.
absl::StatusOr<std::vector<NodeId>> Conformed(GraphBuilder& graph, Arguments operands, DType dtype,
                                              bool rounded = false);

// Applies an operation with float lanes to tensors and constants of any type. Constants alone give
// a constant.
absl::StatusOr<Value> Elementwise(GraphBuilder& graph, Op op, std::span<const Value> operands);

absl::StatusOr<Value> Where(GraphBuilder& graph, const Value& condition, const Value& if_true,
                            const Value& if_false);

// As ToTensor(), but an empty list is of integers too.
absl::StatusOr<NodeId> ToIndices(GraphBuilder& graph, const Value& value, absl::string_view what);

absl::StatusOr<Value> Clip(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Uniform(GraphBuilder& graph, Arguments arguments);

// Casts a tensor, a constant, or nested lists of constants.
absl::StatusOr<NodeId> Cast(GraphBuilder& graph, const Value& value, DType dtype);

}  // namespace halfpipe::language
