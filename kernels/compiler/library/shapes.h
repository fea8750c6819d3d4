// Built-in functions that move elements about, or make them from a shape.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Reshape(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Transpose(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Concat(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Stack(GraphBuilder& graph, Arguments arguments);
// Stacks nested lists that hold tensors, from the inside out. Any other value stays as it is.
absl::StatusOr<Value> StackNested(GraphBuilder& graph, const Value& lists);
absl::StatusOr<Value> BroadcastTo(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> TakeAlongAxis(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Arange(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
