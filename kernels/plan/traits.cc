#include "kernels/plan/traits.h"

#include <algorithm>

namespace halfpipe {

std::vector<NodeTraits> TraitsOf(const std::vector<Node>& nodes) {
  constexpr int kMaxCost = 1000;
  std::vector<NodeId> anchors;
  std::vector<NodeTraits> all;
  all.reserve(nodes.size());
  for (const Node& node : nodes) {
    anchors.push_back(AnchorOf(node, nodes, anchors));
    NodeTraits traits{.anchor = anchors.back(), .shallow = node.operands.empty()};
    if (node.kind == NodeKind::kView) {
      const NodeId base = node.operands[0];
      const bool repeats = node.type.elements() > nodes[base].type.elements();
      traits.shallow = all[base].shallow || (repeats && traits.anchor == kNoNode);
      traits.cost = repeats ? 0 : all[base].cost + 1;
    } else if (IsElementwise(node)) {
      traits.shallow = true;
      traits.cost = node.kind == NodeKind::kApply ? InfoOf(node.op).cost : 1;
      for (const NodeId operand : node.operands) {
        traits.shallow = traits.shallow && all[operand].shallow;
        traits.cost += all[operand].cost;
      }
    }
    traits.cost = std::min(traits.cost, kMaxCost);
    all.push_back(traits);
  }
  return all;
}

}  // namespace halfpipe
