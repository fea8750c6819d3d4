// How a product's operands look from the kernel that computes it.
#pragma once

#include <optional>
#include <vector>

#include "kernels/compiler/planner/group.h"

namespace halfpipe {

// The factors of a product, with the nodes whose buffers their accesses are to name.
struct FactorSources {
  Group::Product product;
  NodeId left = kNoNode;
  NodeId right = kNoNode;
};

// For a group that reads `product` through `layout`. Nothing if the group would compute an element
// twice, or if its last axes are not the product's rows and columns, in either order.
std::optional<FactorSources> FindFactors(const Nodes& nodes, const Node& product,
                                         const Group& group, const Layout& layout);

}  // namespace halfpipe
