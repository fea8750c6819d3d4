// Maps a product's operands, its factors, onto the index space of the group that computes it.
#pragma once

#include <optional>
#include <vector>

#include "kernels/compiler/planner/group.h"

namespace halfpipe {

// The factors of a product, and the nodes whose buffers they read.
struct FactorSources {
  Group::Product product;
  NodeId left = kNoNode;
  NodeId right = kNoNode;
};

// For a group that reads `product` through `layout`. Returns nullopt if the product cannot be fused
// there: if the group would compute an element twice, or if its last axes are not the product's
// rows and columns, in either order.
std::optional<FactorSources> FindFactors(const Nodes& nodes, const Node& product,
                                         const Group& group, const Layout& layout);

}  // namespace halfpipe
