// einsum, planned as matrix products.
#pragma once

#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// The arguments are the subscripts, and a tuple of the operands.
absl::StatusOr<Value> Einsum(GraphBuilder& graph, Arguments arguments);

}  // namespace halfpipe::language
