// Running totals, and sorting.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Cumsum(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Cumprod(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Sort(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Argsort(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
