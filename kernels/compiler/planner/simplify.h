// Rewrites a graph into the form that fusion expects. No result changes.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

// Merges equal nodes, collapses chains of views, turns empty nodes into constants, and moves
// elementwise work on a reshaped product or reduction to before the view, where it can fuse. It
// fails only if the meter does, and the graph is then unusable.
absl::Status Simplify(Graph& graph, CompileMeter& meter);

// Empties `nodes` and releases their memory from `meter`. It is metered because a large graph takes
// many milliseconds to free.
absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter);

inline bool IsElementwise(const Node& node) {
  return node.kind == NodeKind::kRetype || node.kind == NodeKind::kApply ||
         node.kind == NodeKind::kLookup;
}

inline bool IsInMemory(const Node& node) {
  return node.kind == NodeKind::kBinding || node.kind == NodeKind::kLiteral;
}

inline constexpr NodeId kNoNode = -1;

// A node's anchor is the latest product or reduction that it reaches through elementwise operations
// and views alone, and so could be the epilogue of. A product or reduction is its own anchor.
// Returns kNoNode if there is none. `anchors` holds the anchors of all the `nodes` before this one.
NodeId AnchorOf(const Node& node, const Nodes& nodes, const std::vector<NodeId>& anchors);

// Converts `onto`, a layout over the view's shape, to the same layout over the operand's shape.
// Returns nullopt unless the view only permutes its operand and strides can express the result.
std::optional<Layout> ThroughInverse(const Node& view, const Shape& operand_shape,
                                     const Layout& onto);

}  // namespace halfpipe
