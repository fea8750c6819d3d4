// Rewrites a graph into the form that fusion expects. No result changes.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

// Merges equal nodes, collapses chains of views, turns empty nodes into constants, and moves
// elementwise work on a reshaped product or reduction below the view, where it can fuse.
// Only the meter can fail it, and the graph is then of no use.
absl::Status Simplify(Graph& graph, CompileMeter& meter);

// Empties `nodes`, whose memory `meter` holds. A large graph takes many milliseconds to free.
absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter);

inline bool IsElementwise(const Node& node) {
  return node.kind == NodeKind::kRetype || node.kind == NodeKind::kApply ||
         node.kind == NodeKind::kLookup;
}

inline bool IsInMemory(const Node& node) {
  return node.kind == NodeKind::kBinding || node.kind == NodeKind::kLiteral;
}

inline constexpr NodeId kNoNode = -1;

// The latest product or reduction that `node` could share a kernel with, or kNoNode. `anchors`
// holds that for each of the `nodes` before it.
NodeId AnchorOf(const Node& node, const Nodes& nodes, const std::vector<NodeId>& anchors);

// For a view that only permutes its operand: `onto`, a layout over the view's shape, as a layout
// over the operand's shape.
std::optional<Layout> ThroughInverse(const Node& view, const Shape& operand_shape,
                                     const Layout& onto);

}  // namespace halfpipe
