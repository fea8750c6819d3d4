// Lets a product read u8 and i8 operands as they are stored. Every byte is exact in every float
// type, so a cast of bytes changes no value, and the product's kernels can widen them as they load.
#pragma once

#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

// If `factor` is a cast of bytes, or views, gathers and concats of such casts, returns a u8 or i8
// node with the same shape and values. Otherwise returns `factor`.
NodeId WithoutByteCasts(const Nodes& nodes, NodeId factor, AddNode add);

}  // namespace halfpipe
