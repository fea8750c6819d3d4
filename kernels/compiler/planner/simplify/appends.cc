#include "kernels/compiler/planner/simplify/appends.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

namespace halfpipe {
namespace {

// Whether the node is a concat whose parts follow one another in row-major order.
bool IsAppend(const Node& node) {
  return node.kind == NodeKind::kConcat &&
         std::all_of(node.type.shape.begin(), node.type.shape.begin() + node.index,
                     [](SymInt size) { return size == 1; });
}

// The binding whose leading elements the node is, or null.
const Node* LeadingBinding(const Nodes& nodes, NodeId id) {
  for (int depth = 0; depth < kMaxWalkDepth; ++depth) {
    const Node& node = nodes[id];
    if (node.kind == NodeKind::kBinding) return &node;
    const bool is_leading_slice =
        node.kind == NodeKind::kView && IsDense(node.type.shape, node.layout);
    if (!is_leading_slice) break;
    id = node.operands[0];
  }
  return nullptr;
}

}  // namespace

void SplitAppend(const Nodes& nodes, absl::FunctionRef<bool(int binding)> is_resident, AddNode add,
                 Graph::Output& output) {
  const SymType& whole = nodes[output.node].type;
  NodeId head = IsReshape(nodes[output.node], nodes) ? nodes[output.node].operands[0] : output.node;
  if (nodes[head].kind == NodeKind::kBinding) return;  // It is stored as it is, with no copy.

  std::vector<NodeId> tail;  // last part first
  const int axis = nodes[head].index;
  for (int depth = 0; depth < kMaxWalkDepth && nodes[head].index == axis && IsAppend(nodes[head]);
       ++depth) {
    const std::vector<NodeId>& parts = nodes[head].operands;
    tail.insert(tail.end(), parts.rbegin(), std::prev(parts.rend()));
    head = parts.front();
  }
  const Node* binding = LeadingBinding(nodes, head);
  if (binding == nullptr || !is_resident(binding->index)) {
    return;
  }
  // Rows cannot be added after just a part of a tensor, so the store would copy that part and then
  // the new elements. If those are most of the output, writing them once is faster.
  constexpr int64_t kFewElements = 1 << 16;
  const SymInt kept = nodes[head].type.elements();
  if (kept < binding->type.elements() && whole.elements() - kept >= Max(kept, kFewElements)) return;
  output.prefix = {binding->index, kept, whole};
  if (tail.empty()) {
    output.node = add({.type = {whole.dtype, {0}}});
    return;
  }

  Node joined{.kind = NodeKind::kConcat,
              .type = {whole.dtype, nodes[head].type.shape},
              .operands = {tail.rbegin(), tail.rend()},
              .index = axis};
  joined.type.shape[axis] = 0;
  for (const NodeId part : tail) joined.type.shape[axis] += nodes[part].type.shape[axis];
  output.node = add(std::move(joined));
}

}  // namespace halfpipe
