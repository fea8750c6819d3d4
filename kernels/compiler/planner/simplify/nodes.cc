#include "kernels/compiler/planner/simplify/nodes.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "kernels/tensor/memory.h"

namespace halfpipe {

void Prefetch(const Nodes& nodes, int64_t id) {
  if (id < 0 || id >= std::ssize(nodes)) return;
  const auto* bytes = reinterpret_cast<const char*>(&nodes[id]);
  for (int64_t at = 0; at < kBytes<Node>; at += kCacheLineBytes) __builtin_prefetch(bytes + at);
}

SymShape WithoutUnitAxes(const SymShape& shape) {
  SymShape result;
  std::ranges::remove_copy(shape, std::back_inserter(result), SymInt(1));
  return result;
}

bool IsReshape(const Node& node, const Nodes& nodes) {
  return node.kind == NodeKind::kView && IsDense(node.type.shape, node.layout) &&
         nodes[node.operands[0]].type.elements() == node.type.elements();
}

Node SliceOf(const Nodes& nodes, NodeId id, size_t axis, SymInt begin, SymInt end) {
  Node view{.kind = NodeKind::kView,
            .type = nodes[id].type,
            .exact = nodes[id].exact,
            .operands = {id},
            .layout = DenseLayout(nodes[id].type.shape)};
  view.type.shape[axis] = end - begin;
  view.layout.offset = begin * view.layout.strides[axis];
  if (end - begin == 1) view.layout.strides[axis] = 0;
  return view;
}

NodeId AnchorOf(const Node& node, const Nodes& nodes, const std::vector<NodeId>& anchors) {
  if (IsReceived(node) || node.kind == NodeKind::kReduce) {
    return static_cast<NodeId>(anchors.size());
  }
  if (node.kind == NodeKind::kView) {
    const NodeId anchor = anchors[node.operands[0]];
    const bool repeats_sums = anchor != kNoNode && IsReceived(nodes[anchor]) &&
                              node.type.elements() > nodes[node.operands[0]].type.elements();
    return repeats_sums ? kNoNode : anchor;
  }
  NodeId latest = kNoNode;
  if (IsElementwise(node)) {
    for (const NodeId operand : node.operands) latest = std::max(latest, anchors[operand]);
  }
  return latest;
}

Origin OriginOf(const Node& node, const std::vector<Origin>& origins) {
  if (node.kind == NodeKind::kConstant || node.kind == NodeKind::kIota) return {};
  if (node.kind == NodeKind::kView) {
    SymShape strides;
    for (size_t axis = 0; axis < node.type.shape.size(); ++axis) {
      if (node.type.shape[axis] == 1) continue;
      if (node.layout.strides[axis] == 0) return {};
      strides.push_back(node.layout.strides[axis]);
    }
    Origin origin = origins[node.operands[0]];
    if (strides.size() < 2 || strides.back() == 1) return origin;
    const auto is_shorter = [&](SymInt stride) { return Abs(stride) < Abs(strides.back()); };
    origin.is_transposed ^= std::ranges::any_of(strides, is_shorter);
    return origin;
  }
  if (!IsElementwise(node)) return {static_cast<NodeId>(origins.size()), !IsInMemory(node)};
  return origins[std::ranges::max(node.operands, {}, [&](NodeId operand) {
    return std::pair(origins[operand].is_computed, origins[operand].source);
  })];
}

std::optional<SymLayout> ThroughInverse(const Node& view, const SymShape& operand_shape,
                                        const SymLayout& onto) {
  const SymShape& shape = view.type.shape;
  if (!IsPermutation(shape, view.layout, ElementCount(operand_shape))) return std::nullopt;
  // With its axes sorted by stride and none reversed, the view is in the operand's order.
  Shape axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater<>(),
                    [&](int64_t axis) { return Abs(view.layout.strides[axis]); });
  SymShape sorted_shape;
  SymLayout sorted{.offset = onto.offset};
  for (const int64_t axis : axes) {
    const bool reversed = view.layout.strides[axis] < 0;
    if (reversed) sorted.offset += (shape[axis] - 1) * onto.strides[axis];
    sorted_shape.push_back(shape[axis]);
    sorted.strides.push_back(reversed ? -onto.strides[axis] : onto.strides[axis]);
  }
  return Compose(operand_shape, DenseLayout(operand_shape), sorted_shape, sorted);
}

}  // namespace halfpipe
