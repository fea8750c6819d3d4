// Runs an operation's scalar body on one lane, for code that needs the result and not the speed.
#pragma once

#include "kernels/ops/op.h"

namespace halfpipe {

// Operands past the operation's arity are ignored. Where the contract gives only an error bound,
// the last bits may differ from those of a SIMD loop.
Scalar Evaluate(Op op, Scalar a, Scalar b = {}, Scalar c = {});

}  // namespace halfpipe
