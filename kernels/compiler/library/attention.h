// The built-in function attention(q, k, v, mask, causal, scale).
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

absl::StatusOr<Value> Attention(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
