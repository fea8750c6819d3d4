#include "kernels/compiler/planner/fuse/traits.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

NodeTraits OfView(const Node& view, const Node& base, const NodeTraits& of_base, NodeId anchor) {
  if (view.type.elements() <= base.type.elements()) {
    return {.anchor = anchor,
            .is_epilogue = of_base.is_epilogue && view.type.elements() == base.type.elements(),
            .cost = of_base.cost + 1,
            .shallow = of_base.shallow,
            .source_elements = of_base.source_elements};
  }
  return {.anchor = anchor,
          .shallow = of_base.shallow || anchor == kNoNode,
          .source_elements = of_base.inflated ? of_base.source_elements : base.type.elements()};
}

NodeTraits OfOperation(const Node& node, const std::vector<NodeTraits>& all, NodeId anchor) {
  // A gather may miss the cache at every element. This cost keeps it from being rematerialized
  // unless its result is inflated.
  constexpr int kGatherCost = 16;
  constexpr int kContainsCost = 2 * kGatherCost;
  NodeTraits traits{.anchor = anchor, .cost = 1, .shallow = true};
  if (node.kind == NodeKind::kApply) traits.cost = InfoOf(node.op).cost;
  if (node.kind == NodeKind::kGather) traits.cost = kGatherCost;
  if (node.kind == NodeKind::kContains) traits.cost = kContainsCost;
  for (const NodeId operand : node.operands) {
    traits.is_epilogue = traits.is_epilogue || (IsElementwise(node) && all[operand].is_epilogue);
    traits.shallow = traits.shallow && all[operand].shallow;
    traits.cost += all[operand].cost;
    traits.source_elements = Max(traits.source_elements, all[operand].source_elements);
  }
  return traits;
}

}  // namespace

absl::StatusOr<std::vector<NodeTraits>> TraitsOf(const Nodes& nodes, MemoryCharge& charge) {
  constexpr int kMaxCost = 1000;
  constexpr int64_t kLarge = 1 << 24;
  constexpr int64_t kInflation = 256;
  constexpr int64_t kNanosecondsPerNode = 120;
  charge.Add(std::ssize(nodes) * (kBytes<NodeTraits> + kBytes<NodeId> + kBytes<Origin>));
  HP_RETURN_IF_ERROR(charge.meter().Spend(0));
  std::vector<NodeId> anchors;
  anchors.reserve(nodes.size());
  std::vector<Origin> origins;
  origins.reserve(nodes.size());
  std::vector<NodeTraits> all;
  all.reserve(nodes.size());
  for (const Node& node : nodes) {
    HP_RETURN_IF_ERROR(charge.meter().Spend(kNanosecondsPerNode));
    Prefetch(nodes, std::ssize(all) + kPrefetchDistance);
    const NodeId anchor = anchors.emplace_back(AnchorOf(node, nodes, anchors));
    const SymInt elements = node.type.elements();
    NodeTraits traits{.anchor = anchor,
                      .is_epilogue = anchor != kNoNode,
                      .shallow = node.operands.empty(),
                      .source_elements = IsInMemory(node) ? elements : 0};
    if (node.kind == NodeKind::kView) {
      traits = OfView(node, nodes[node.operands[0]], all[node.operands[0]], anchor);
    } else if (IsElementwise(node) || node.kind == NodeKind::kGather ||
               node.kind == NodeKind::kContains) {
      traits = OfOperation(node, all, anchor);
    }
    traits.cost = std::min(traits.cost, kMaxCost);
    traits.inflated =
        traits.shallow && elements >= kLarge && elements >= kInflation * traits.source_elements;
    traits.origin = origins.emplace_back(OriginOf(node, origins));
    NodeTraits& added = all.emplace_back(traits);
    added.is_repeatable = !added.origin.is_computed || all[added.origin.source].shallow;
  }
  return all;
}

}  // namespace halfpipe
