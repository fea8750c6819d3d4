// Built-in functions that combine the elements of each row.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Sum(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<NodeId> SumLastAxes(GraphBuilder& graph, NodeId x, size_t count);
absl::StatusOr<Value> Mean(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Max(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Min(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Argmax(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Argmin(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> TopK(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Softmax(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> LogSoftmax(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> LayerNorm(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> RmsNorm(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
