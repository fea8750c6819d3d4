// Questions about a graph's nodes that both simplification and fusion ask.
#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

inline constexpr NodeId kNoNode = -1;
inline constexpr int kNoAxis = -1;

// Bounds each walk down the graph, so that planning stays linear on an adversarial chain.
inline constexpr int kMaxWalkDepth = 8;

// Simplifies a node whose operands are already simplified, and adds it to the graph. References to
// other nodes stay valid.
using AddNode = absl::FunctionRef<NodeId(Node)>;

inline bool IsElementwise(const Node& node) {
  return node.kind == NodeKind::kRetype || node.kind == NodeKind::kApply ||
         node.kind == NodeKind::kLookup;
}

inline bool IsInMemory(const Node& node) {
  return node.kind == NodeKind::kBinding || node.kind == NodeKind::kLiteral;
}

// Whether a kernel computes the node's elements from operands in memory, and hands them to a tape.
inline bool IsReceived(const Node& node) {
  return node.kind == NodeKind::kProduct || node.kind == NodeKind::kAttention ||
         node.kind == NodeKind::kConv || node.kind == NodeKind::kPool;
}

// Whether a kernel takes the node's operand from a tape, and writes the node to its own buffer.
inline bool WritesItself(const Node& node) {
  return node.kind == NodeKind::kTopIndices || node.kind == NodeKind::kScan ||
         node.kind == NodeKind::kSort || node.kind == NodeKind::kArgsort ||
         node.kind == NodeKind::kScatter;
}

// Whether a step must store the node before a product can read it.
inline bool IsComputedWhole(const Node& node) {
  return !node.operands.empty() && node.kind != NodeKind::kConcat;
}

// For a pass over the nodes, which calls this a few nodes ahead. A large graph is beyond the
// caches, and the hardware cannot follow a deque from one node to the next.
inline constexpr NodeId kPrefetchDistance = 4;
void Prefetch(const Nodes& nodes, int64_t id);

SymShape WithoutUnitAxes(const SymShape& shape);

// Whether the node is a view of all of its operand's elements, in their order.
bool IsReshape(const Node& node, const Nodes& nodes);

// A view of the indices from `begin` to `end` along one axis of a node. The range is not empty.
Node SliceOf(const Nodes& nodes, NodeId id, size_t axis, SymInt begin, SymInt end);

// A node's anchor is the latest received node or reduction that it reaches through elementwise
// operations and views alone, and so could be the epilogue of. Each of those is its own anchor.
// Returns kNoNode if there is none. `anchors` holds the anchors of all the `nodes` before this one.
NodeId AnchorOf(const Node& node, const Nodes& nodes, const std::vector<NodeId>& anchors);

// The value that a node is an elementwise function of, apart from whatever is broadcast.
struct Origin {
  // Neither a view nor elementwise. Of several, the latest that is computed, or else the latest.
  NodeId source = kNoNode;
  bool is_computed = false;  // there is a source, and it is not in memory
  // The node's last axis goes down the source's columns.
  bool is_transposed = false;
};

// `origins` holds the origins of all the nodes before this one.
Origin OriginOf(const Node& node, const std::vector<Origin>& origins);

// Converts `onto`, a layout over the view's shape, to the same layout over the operand's shape.
// Returns nullopt unless the view only permutes its operand and strides can express the result.
std::optional<SymLayout> ThroughInverse(const Node& view, const SymShape& operand_shape,
                                        const SymLayout& onto);

}  // namespace halfpipe
