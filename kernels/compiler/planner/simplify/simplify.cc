#include "kernels/compiler/planner/simplify/simplify.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/simplify/appends.h"
#include "kernels/compiler/planner/simplify/attend_by_parts.h"
#include "kernels/compiler/planner/simplify/gather_by_parts.h"
#include "kernels/compiler/planner/simplify/graph_editor.h"
#include "kernels/compiler/planner/simplify/live_nodes.h"
#include "kernels/compiler/planner/simplify/nodes.h"
#include "kernels/compiler/planner/simplify/patches.h"
#include "kernels/compiler/planner/simplify/push_selections.h"
#include "kernels/compiler/planner/simplify/sources.h"
#include "kernels/compiler/planner/simplify/split_sums.h"

namespace halfpipe {
namespace {

auto IdentityOf(const Node& node) {
  // Naming every member makes a new one fail to compile here, and not merge unequal nodes.
  const auto& [kind, type, exact, position, operands, op, index, constant, layout, index_stride,
               index_limit, window, origin] = node;
  return std::tie(kind, type.dtype, exact, operands, op, index, type.shape, constant, layout,
                  index_stride, index_limit, window);
}

size_t HashOfHints(const Node& node) {
  return absl::HashOf(node.kind, node.type.dtype, node.exact, node.operands, node.op, node.index,
                      HintOf(node.type.shape), node.constant.hint(), node.layout.offset.hint(),
                      HintOf(node.layout.strides), node.index_stride.hint(),
                      node.index_limit.hint());
}

bool IsRounding(const Node& node) {
  return node.kind == NodeKind::kApply &&
         (node.op == Op::kRoundToF16 || node.op == Op::kRoundToBf16);
}

int64_t NanosecondsFor(const Node& node) { return 600 + 20 * std::ssize(node.operands); }

class Simplifier {
 public:
  Simplifier(size_t expected_nodes, const Tactics& tactics, MemoryCharge& charge)
      : tactics_(tactics), charge_(charge), known_(0, Hash{&hashes_}, Equal{&hashes_, &nodes_}) {
    known_.reserve(expected_nodes);
  }

  // The operands of `node` are already simplified.
  NodeId Add(Node node) {
    charge_.meter().Spend(NanosecondsFor(node)).IgnoreError();  // Simplify() reports it
    if (node.type.elements() == 0) return Constant(node.type, {});
    switch (node.kind) {
      case NodeKind::kRetype:
      case NodeKind::kApply:
      case NodeKind::kLookup:
        return AddElementwise(std::move(node));
      case NodeKind::kView:
        return View(node.operands[0], node.type.shape, node.layout);
      case NodeKind::kGather:
        return AddGather(std::move(node));
      case NodeKind::kConcat:
        std::erase_if(node.operands, [&](NodeId id) { return nodes_[id].type.elements() == 0; });
        if (node.operands.size() == 1) return Retype(node.operands[0], node);
        break;
      case NodeKind::kReduce:
        if (nodes_[node.operands[0]].type.shape == node.type.shape) {
          return Retype(node.operands[0], node);
        }
        break;
      case NodeKind::kProduct:
        for (NodeId& factor : node.operands) {
          factor = WithoutByteCasts(nodes_, factor,
                                    [this](Node added) { return Add(std::move(added)); });
        }
        break;
      case NodeKind::kAttention: {
        const auto add = [this](Node added) { return Add(std::move(added)); };
        if (const std::optional<NodeId> split = AttendByParts(nodes_, node, tactics_, add))
          return *split;
        break;
      }
      case NodeKind::kBinding:
      case NodeKind::kLiteral:
      case NodeKind::kConstant:
      case NodeKind::kIota:
      case NodeKind::kContains:
      case NodeKind::kTopIndices:
      case NodeKind::kTopValues:
      case NodeKind::kScan:
      case NodeKind::kSort:
      case NodeKind::kArgsort:
      case NodeKind::kScatter:
      case NodeKind::kConv:
      case NodeKind::kPool:
        break;
    }
    return Intern(std::move(node));
  }

  NodeId Constant(SymType type, SymInt bits, bool exact = true) {
    return Intern({.type = std::move(type), .exact = exact, .constant = bits});
  }

  // For the nodes that rewrites add from now on.
  void set_position(int32_t position) { position_ = position; }

  const Nodes& nodes() const { return nodes_; }
  Nodes TakeNodes() { return std::move(nodes_); }

 private:
  struct Hash {
    const std::vector<size_t>* hashes;
    size_t operator()(NodeId id) const { return (*hashes)[id]; }
  };
  struct Equal {
    const std::vector<size_t>* hashes;
    const Nodes* nodes;
    // The hashes go first, so that comparing unrelated nodes leaves no guard.
    bool operator()(NodeId a, NodeId b) const {
      return (*hashes)[a] == (*hashes)[b] && IdentityOf((*nodes)[a]) == IdentityOf((*nodes)[b]);
    }
  };

  NodeId Intern(Node node) {
    if (node.position == kNoPosition) node.position = position_;
    hashes_.push_back(HashOfHints(node));
    nodes_.push_back(std::move(node));
    const auto [found, added] = known_.insert(static_cast<NodeId>(nodes_.size()) - 1);
    if (added) {
      charge_.meter().Hold(nodes_.back().footprint_bytes());
      charge_.Add(kGrowingBytes<NodeId> + kGrowingBytes<size_t>);
      anchors_.push_back(AnchorOf(nodes_.back(), nodes_, anchors_));
    } else {
      nodes_.pop_back();
      hashes_.pop_back();
    }
    return *found;
  }

  NodeId Retype(NodeId operand, const Node& like) {
    return AddElementwise(
        {.kind = NodeKind::kRetype, .type = like.type, .exact = like.exact, .operands = {operand}});
  }

  // Moves `operand` and `layout` down through views for as long as strides can express it.
  void SkipViews(NodeId& operand, const SymShape& shape, SymLayout& layout) const {
    for (int depth = 0; depth < kMaxWalkDepth && nodes_[operand].kind == NodeKind::kView; ++depth) {
      const Node& view = nodes_[operand];
      std::optional<SymLayout> composed = Compose(shape, layout, view.type.shape, view.layout);
      if (!composed) return;
      layout = *std::move(composed);
      operand = view.operands[0];
    }
  }

  NodeId View(NodeId operand, const SymShape& shape, SymLayout layout) {
    SkipViews(operand, shape, layout);
    const Node& base = nodes_[operand];
    SymType type{base.type.dtype, shape};
    if (base.kind == NodeKind::kConstant) return Constant(type, base.constant, base.exact);
    if (IsDense(shape, layout) && shape == base.type.shape) return operand;
    Node view{.kind = NodeKind::kView,
              .type = std::move(type),
              .exact = base.exact,
              .operands = {operand},
              .layout = std::move(layout)};
    const auto add = [this](Node added) { return Add(std::move(added)); };
    if (const std::optional<NodeId> few = SliceOfPatch(nodes_, view, add)) return *few;
    return Intern(std::move(view));
  }

  NodeId AddGather(Node node) {
    if (node.index_limit > 0) {
      SymShape shape = node.type.shape;
      shape.push_back(node.index_limit);
      node.layout.strides.push_back(node.index_limit == 1 ? 0 : node.index_stride);
      SkipViews(node.operands[0], shape, node.layout);
      node.index_stride = node.layout.strides.back();
      node.layout.strides.pop_back();
      const auto add = [this](Node added) { return Add(std::move(added)); };
      if (const std::optional<NodeId> few = GatherFromPatch(nodes_, node, add)) return *few;
      if (IsWorthLoading(nodes_, node.operands[0], tactics_)) {
        if (const std::optional<NodeId> split = GatherByParts(nodes_, node, add)) return *split;
      }
    }
    return Intern(std::move(node));
  }

  NodeId AddElementwise(Node node) {
    if (node.kind == NodeKind::kRetype) {
      const Node& operand = nodes_[node.operands[0]];
      if (operand.type == node.type && operand.exact == node.exact) return node.operands[0];
    }
    if (node.kind == NodeKind::kApply && node.op == Op::kPow) {
      // x * x has exactly the bits of pow(x, 2).
      const Node& exponent = nodes_[node.operands[1]];
      if (exponent.kind == NodeKind::kConstant &&
          exponent.constant == BitsOf({.real = 2}, Lane::kFloat)) {
        node.op = Op::kMultiply;
        node.operands[1] = node.operands[0];
      }
    }
    if (node.kind == NodeKind::kApply && node.op == NarrowingOp(node.type.dtype)) {
      if (const std::optional<NodeId> same = WidenedFrom(node.operands[0], node.type.dtype))
        return *same;
      if (ShouldNarrowParts(node.operands[0], node.type.dtype)) {
        return NarrowParts(node.operands[0], node, kMaxWalkDepth);
      }
    }
    for (const NodeId operand : node.operands) {
      if (nodes_[operand].kind != NodeKind::kView) continue;
      if (anchors_[nodes_[operand].operands[0]] == kNoNode) continue;
      if (const std::optional<NodeId> moved = MoveBelowView(node, operand)) return *moved;
    }
    return Intern(std::move(node));
  }

  // The exact value of `dtype` that the node is, or is a widening cast of.
  std::optional<NodeId> WidenedFrom(NodeId id, DType dtype) const {
    if (nodes_[id].kind == NodeKind::kRetype && nodes_[id].type.dtype != dtype)
      id = nodes_[id].operands[0];
    return nodes_[id].exact && nodes_[id].type.dtype == dtype ? std::optional(id) : std::nullopt;
  }

  // Whether the node is a concat that has `dtype`, or that starts or ends with a part that had it.
  // Narrowing leaves such a part as it is, so a 16-bit cache with a wider new row is never widened.
  bool ShouldNarrowParts(NodeId id, DType dtype) const {
    for (int depth = 0; depth < kMaxWalkDepth && nodes_[id].kind == NodeKind::kConcat; ++depth) {
      const std::vector<NodeId>& parts = nodes_[id].operands;
      if (nodes_[id].type.dtype == dtype || WidenedFrom(parts.front(), dtype) ||
          WidenedFrom(parts.back(), dtype)) {
        return true;
      }
      id = parts.front();
    }
    return false;
  }

  NodeId NarrowParts(NodeId id, Node narrowing, int depth) {
    if (!charge_.meter().Spend(NanosecondsFor(nodes_[id])).ok()) return id;
    const DType dtype = narrowing.type.dtype;
    narrowing.type.shape = nodes_[id].type.shape;
    narrowing.operands = {id};
    if (const std::optional<NodeId> same = WidenedFrom(id, dtype)) return *same;
    if (nodes_[id].kind != NodeKind::kConcat) return AddElementwise(std::move(narrowing));
    if (const auto found = narrowed_.find({id, dtype}); found != narrowed_.end())
      return found->second;
    if (depth == 0) return Intern(std::move(narrowing));
    Node node = nodes_[id];
    for (NodeId& part : node.operands) part = NarrowParts(part, narrowing, depth - 1);
    node.type.dtype = dtype;
    node.exact = true;
    return narrowed_[{id, dtype}] = Intern(std::move(node));
  }

  // Rewrites op(view(x)) as view(op(x)), so that the operation can fuse into the epilogue of x.
  std::optional<NodeId> MoveBelowView(Node node, NodeId view_id) {
    const Node view = nodes_[view_id];
    const NodeId base = view.operands[0];
    const SymShape shape = nodes_[base].type.shape;
    if (nodes_[base].kind == NodeKind::kView) return std::nullopt;
    if (IsRounding(node) && node.type.dtype == view.type.dtype) {
      // Round the whole base, so that all slices of one product share one rounded copy.
      node.operands = {base};
    } else {
      const std::optional<SymLayout> back =
          ThroughInverse(view, shape, DenseLayout(view.type.shape));
      const auto follows = [&](NodeId id) { return id == view_id || Follows(id, shape, *back); };
      if (!back || !std::ranges::all_of(node.operands, follows)) return std::nullopt;
      for (NodeId& id : node.operands) id = id == view_id ? base : View(id, shape, *back);
    }
    node.type.shape = shape;
    return View(Intern(std::move(node)), view.type.shape, view.layout);
  }

  // Whether `id` can be viewed through `layout` with no risk of needing a copy.
  bool Follows(NodeId id, const SymShape& shape, const SymLayout& layout) const {
    const Node& node = nodes_[id];
    if (node.kind == NodeKind::kView) {
      return Compose(shape, layout, node.type.shape, node.layout).has_value();
    }
    return node.operands.empty();
  }

  const Tactics& tactics_;
  MemoryCharge& charge_;  // for all but the nodes
  Nodes nodes_;
  int32_t position_ = kNoPosition;
  std::vector<size_t> hashes_;  // cached, so that rehashing `known_` causes no long pause
  std::vector<NodeId> anchors_;
  absl::flat_hash_map<std::pair<NodeId, DType>, NodeId> narrowed_;  // by concat
  absl::flat_hash_set<NodeId, Hash, Equal> known_;
};

// Replaces the graph's nodes with their simplified forms. Returns whether any but an elementwise
// operation or a concat reads a computed value.
absl::StatusOr<bool> Rebuild(Graph& graph, const Storing& storing, const Tactics& tactics,
                             CompileMeter& meter) {
  // For the table of known nodes, and for their new ids.
  MemoryCharge charge(meter, std::ssize(graph.nodes) * 2 * kGrowingBytes<NodeId>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  Simplifier simplifier(graph.nodes.size(), tactics, charge);
  const Nodes& nodes = simplifier.nodes();
  std::vector<NodeId> renamed;
  renamed.reserve(graph.nodes.size());
  // A top-k over rows of length 1 folds to the row itself and index 0. Later passes rely on that,
  // since they drop unit axes. This has the new operand of each such kTopIndices.
  absl::flat_hash_map<NodeId, NodeId> rows_of_one;
  bool reads_computed = false;
  const auto is_computed = [&](NodeId id) { return !nodes[id].operands.empty(); };
  // Each node is freed at once, so its successor takes memory that is still in the cache.
  while (!graph.nodes.empty()) {
    HP_RETURN_IF_ERROR(meter.Spend(0));
    Prefetch(graph.nodes, kPrefetchDistance);
    meter.Release(graph.nodes.front().footprint_bytes());
    Node node = std::move(graph.nodes.front());
    graph.nodes.pop_front();
    simplifier.set_position(node.position);
    if (node.kind == NodeKind::kTopValues && rows_of_one.contains(node.operands[0])) {
      node.kind = NodeKind::kRetype;
      node.operands = {rows_of_one.at(node.operands[0])};
    } else {
      for (NodeId& operand : node.operands) operand = renamed[operand];
    }
    if (node.kind == NodeKind::kTopIndices && nodes[node.operands[0]].type.shape.back() == 1) {
      charge.Add(kGrowingBytes<std::pair<NodeId, NodeId>>);
      rows_of_one.emplace(renamed.size(), node.operands[0]);
      node = {.type = node.type};
    }
    reads_computed = reads_computed || (!IsElementwise(node) && node.kind != NodeKind::kConcat &&
                                        std::ranges::any_of(node.operands, is_computed));
    renamed.push_back(simplifier.Add(std::move(node)));
  }
  for (Graph::Output& output : graph.outputs) output.node = renamed[output.node];
  const auto is_resident = [&](int index) {
    const Binding& binding = graph.bindings[index];
    return binding.resident || storing.resident_inputs.contains(binding.name);
  };
  const auto add = [&](Node node) { return simplifier.Add(std::move(node)); };
  for (size_t index = 0, count = graph.outputs.size(); index < count; ++index) {
    if (!storing.outputs.contains(graph.outputs[index].name)) continue;
    simplifier.set_position(nodes[graph.outputs[index].node].position);
    HP_RETURN_IF_ERROR(meter.Spend(0));
    if (SplitPatch(nodes, is_resident, add, graph.outputs, index)) {
      meter.Hold(2 * kGrowingBytes<Graph::Output>);
    } else {
      SplitAppend(nodes, is_resident, add, graph.outputs[index]);
    }
  }
  HP_RETURN_IF_ERROR(meter.status());
  graph.nodes = simplifier.TakeNodes();
  return reads_computed;
}

// Computes only what is read, and a large value in blocks if it is only summed. Returns whether
// that changed the graph, which is then out of order.
absl::StatusOr<bool> TrimWork(Graph& graph, const Tactics& tactics, CompileMeter& meter) {
  GraphEditor editor(graph, meter);
  SumSplitter splitter(graph, editor, tactics);
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    HP_RETURN_IF_ERROR(meter.Spend(NanosecondsFor(graph.nodes[id]) / 4));
    if (!PushSelections(editor, id, editor.Visit(id), tactics)) continue;
    if (std::optional<Node> split = splitter.Split(graph.nodes[id])) {
      editor.Replace(id, *std::move(split));
    }
    editor.Keep(id);
  }
  return editor.has_changed();
}

}  // namespace

absl::Status Simplify(Graph& graph, const Storing& storing, const Tactics& tactics,
                      CompileMeter& meter) {
  HP_ASSIGN_OR_RETURN(const bool reads_computed, Rebuild(graph, storing, tactics, meter));
  if (!reads_computed) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const bool changed, TrimWork(graph, tactics, meter));
  if (!changed) return absl::OkStatus();
  HP_RETURN_IF_ERROR(SortLiveNodes(graph, meter));
  // The appends and patches are already split.
  return Rebuild(graph, {}, tactics, meter).status();
}

}  // namespace halfpipe
