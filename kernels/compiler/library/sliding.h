// Convolution and pooling, in PyTorch's layouts.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Conv(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> MaxPool(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> AvgPool(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
