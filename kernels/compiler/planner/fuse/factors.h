// Maps the operands of a product or an attention onto the index space of the group that computes
// it. The results name nodes, whose buffers the caller fills in.
#pragma once

#include <optional>

#include "kernels/compiler/planner/fuse/group.h"

namespace halfpipe {

// For a group that reads `product` through `layout`. Returns nullopt if the product cannot be fused
// there: if the group would compute an element twice, or if its last axes are not the product's
// rows and columns, in either order.
std::optional<Group::Product> FindFactors(const Nodes& nodes, const Node& product,
                                          const Group& group, const SymLayout& layout,
                                          const Tactics& tactics);

// Returns nullopt unless the group has the attention's own shape, and reads it in order.
std::optional<Group::Attention> FindAttentionOperands(const Nodes& nodes, const Node& attention,
                                                      const Group& group, const SymLayout& layout);

}  // namespace halfpipe
