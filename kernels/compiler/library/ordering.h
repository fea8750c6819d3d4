// Running totals, sorting, and searching what is sorted.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Cumsum(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Cumprod(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Sort(GraphBuilder& graph, Arguments arguments);
absl::StatusOr<Value> Argsort(GraphBuilder& graph, Arguments arguments);
// The prelude's _contains(key_set, keys), whose arguments are as for NodeKind::kContains.
absl::StatusOr<Value> IsInKeySet(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
