// Maps the operands of a product or an attention onto the index space of the group that computes
// it. The results name nodes, whose buffers the caller fills in.
#pragma once

#include <optional>

#include "kernels/compiler/planner/fuse/group.h"

namespace halfpipe {

// Whether operand `side` of the product, 0 or 1, is a large matrix that is computed row by row, and
// the other has few rows, as in `q @ table[ids].T`. The step must then have it on the left, where
// it passes band by band. On the right it would be held whole.
bool IsTallOperand(const Nodes& nodes, const Node& product, size_t side, const Tactics& tactics);

// For a group that reads `product` through `layout`. Returns nullopt if the product cannot be fused
// there: if the group would compute an element twice, if its last axes are not the product's
// rows and columns, in either order, or if that order would put a tall operand on the right.
std::optional<Group::Product> FindFactors(const Nodes& nodes, const Node& product,
                                          const Group& group, const SymLayout& layout,
                                          const Tactics& tactics);

// Returns nullopt unless the group has the attention's own shape, and reads it in order.
std::optional<Group::Attention> FindAttentionOperands(const Nodes& nodes, const Node& attention,
                                                      const Group& group, const SymLayout& layout);

// The same for a convolution or a pooling.
std::optional<Group::Sliding> FindSlidingOperands(const Nodes& nodes, const Node& node,
                                                  const Group& group, const SymLayout& layout);

}  // namespace halfpipe
