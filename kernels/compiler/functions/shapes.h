// Built-in functions that move elements about, or make them from a shape.
#pragma once

#include "kernels/compiler/functions/builtins.h"

namespace halfpipe::language {

absl::StatusOr<Value> Reshape(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Transpose(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Concat(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> TakeAlongAxis(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Arange(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Zeros(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Ones(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
