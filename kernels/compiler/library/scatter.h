// Copies of a table with some rows changed.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Scatter(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> ScatterAdd(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
