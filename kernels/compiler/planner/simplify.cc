#include "kernels/compiler/planner/simplify.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// Bounds each walk down the graph, so that planning stays linear on an adversarial chain.
constexpr int kMaxDepth = 8;

auto IdentityOf(const Node& node) {
  // Naming every member makes a new one fail to compile here, and not merge unequal nodes.
  const auto& [kind, type, exact, operands, op, index, constant, layout, index_stride, index_limit,
               origin] = node;
  return std::tuple_cat(
      std::tie(kind, type.dtype, type.shape, exact, operands, op, index, constant.integer,
               layout.offset, layout.strides, index_stride, index_limit),
      std::make_tuple(std::bit_cast<uint32_t>(constant.real)));
}

bool IsRounding(const Node& node) {
  return node.kind == NodeKind::kApply &&
         (node.op == Op::kRoundToF16 || node.op == Op::kRoundToBf16);
}

int64_t NanosecondsFor(const Node& node) { return 600 + 20 * std::ssize(node.operands); }

class Simplifier {
 public:
  Simplifier(size_t expected_nodes, MemoryCharge& charge)
      : charge_(charge), known_(0, Hash{&hashes_}, Equal{&nodes_}) {
    known_.reserve(expected_nodes);
  }

  // The operands of `node` are already simplified.
  NodeId Add(Node node) {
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
      case NodeKind::kBinding:
      case NodeKind::kLiteral:
      case NodeKind::kConstant:
      case NodeKind::kIota:
      case NodeKind::kProduct:
      case NodeKind::kTopIndices:
      case NodeKind::kTopValues:
        break;
    }
    return Intern(std::move(node));
  }

  NodeId Constant(TensorType type, Scalar value, bool exact = true) {
    return Intern({.type = std::move(type), .exact = exact, .constant = value});
  }

  Nodes TakeNodes() { return std::move(nodes_); }

 private:
  struct Hash {
    const std::vector<size_t>* hashes;
    size_t operator()(NodeId id) const { return (*hashes)[id]; }
  };
  struct Equal {
    const Nodes* nodes;
    bool operator()(NodeId a, NodeId b) const {
      return IdentityOf((*nodes)[a]) == IdentityOf((*nodes)[b]);
    }
  };

  NodeId Intern(Node node) {
    hashes_.push_back(absl::HashOf(IdentityOf(node)));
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
  void SkipViews(NodeId& operand, const Shape& shape, Layout& layout) const {
    for (int depth = 0; depth < kMaxDepth && nodes_[operand].kind == NodeKind::kView; ++depth) {
      const Node& view = nodes_[operand];
      std::optional<Layout> composed = Compose(shape, layout, view.type.shape, view.layout);
      if (!composed) return;
      layout = *std::move(composed);
      operand = view.operands[0];
    }
  }

  NodeId View(NodeId operand, const Shape& shape, Layout layout) {
    SkipViews(operand, shape, layout);
    const Node& base = nodes_[operand];
    TensorType type{base.type.dtype, shape};
    if (base.kind == NodeKind::kConstant) return Constant(type, base.constant, base.exact);
    if (shape == base.type.shape && IsDense(shape, layout)) return operand;
    return Intern({.kind = NodeKind::kView,
                   .type = std::move(type),
                   .exact = base.exact,
                   .operands = {operand},
                   .layout = std::move(layout)});
  }

  NodeId AddGather(Node node) {
    if (node.index_limit > 0) {
      Shape shape = node.type.shape;
      shape.push_back(node.index_limit);
      node.layout.strides.push_back(node.index_limit == 1 ? 0 : node.index_stride);
      SkipViews(node.operands[0], shape, node.layout);
      node.index_stride = node.layout.strides.back();
      node.layout.strides.pop_back();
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
      if (exponent.kind == NodeKind::kConstant && exponent.constant.real == 2) {
        node.op = Op::kMultiply;
        node.operands[1] = node.operands[0];
      }
    }
    if (IsRounding(node) && nodes_[node.operands[0]].kind == NodeKind::kConcat &&
        nodes_[node.operands[0]].type.dtype == node.type.dtype) {
      return RoundParts(node.operands[0], node, kMaxDepth);
    }
    for (const NodeId operand : node.operands) {
      if (nodes_[operand].kind != NodeKind::kView) continue;
      if (anchors_[nodes_[operand].operands[0]] == kNoNode) continue;
      if (const std::optional<NodeId> moved = MoveBelowView(node, operand)) return *moved;
    }
    return Intern(std::move(node));
  }

  // Rounds a concat part by part, so that appending to a 16-bit cache does not widen all of it.
  NodeId RoundParts(NodeId id, Node rounding, int depth) {
    if (nodes_[id].exact || !charge_.meter().Spend(NanosecondsFor(nodes_[id])).ok()) return id;
    Node node = nodes_[id];
    if (node.kind != NodeKind::kConcat || depth == 0) {
      rounding.type = node.type;
      rounding.operands = {id};
      return Intern(std::move(rounding));
    }
    if (const auto found = rounded_concats_.find(id); found != rounded_concats_.end())
      return found->second;
    for (NodeId& part : node.operands) part = RoundParts(part, rounding, depth - 1);
    node.exact = true;
    return rounded_concats_[id] = Intern(std::move(node));
  }

  // Rewrites op(view(x)) as view(op(x)), so that the operation can fuse into the epilogue of x.
  std::optional<NodeId> MoveBelowView(Node node, NodeId view_id) {
    const Node view = nodes_[view_id];
    const NodeId base = view.operands[0];
    const Shape shape = nodes_[base].type.shape;
    if (nodes_[base].kind == NodeKind::kView) return std::nullopt;
    if (IsRounding(node) && node.type.dtype == view.type.dtype) {
      // Round the whole base, so that all slices of one product share one rounded copy.
      node.operands = {base};
    } else {
      const std::optional<Layout> back = ThroughInverse(view, shape, DenseLayout(view.type.shape));
      const auto follows = [&](NodeId id) { return id == view_id || Follows(id, shape, *back); };
      if (!back || !std::ranges::all_of(node.operands, follows)) return std::nullopt;
      for (NodeId& id : node.operands) id = id == view_id ? base : View(id, shape, *back);
    }
    node.type.shape = shape;
    return View(Intern(std::move(node)), view.type.shape, view.layout);
  }

  // Whether `id` can be viewed through `layout` with no risk of needing a copy.
  bool Follows(NodeId id, const Shape& shape, const Layout& layout) const {
    const Node& node = nodes_[id];
    if (node.kind == NodeKind::kView) {
      return Compose(shape, layout, node.type.shape, node.layout).has_value();
    }
    return node.operands.empty();
  }

  MemoryCharge& charge_;  // for all but the nodes
  Nodes nodes_;
  std::vector<size_t> hashes_;  // cached, so that rehashing `known_` causes no long pause
  std::vector<NodeId> anchors_;
  absl::flat_hash_map<NodeId, NodeId> rounded_concats_;
  absl::flat_hash_set<NodeId, Hash, Equal> known_;
};

}  // namespace

NodeId AnchorOf(const Node& node, const Nodes& nodes, const std::vector<NodeId>& anchors) {
  if (node.kind == NodeKind::kProduct || node.kind == NodeKind::kReduce) {
    return static_cast<NodeId>(anchors.size());
  }
  if (node.kind == NodeKind::kView) {
    const NodeId anchor = anchors[node.operands[0]];
    const bool repeats = node.type.elements() > nodes[node.operands[0]].type.elements();
    const bool is_product = anchor != kNoNode && nodes[anchor].kind == NodeKind::kProduct;
    return repeats && is_product ? kNoNode : anchor;
  }
  NodeId latest = kNoNode;
  if (IsElementwise(node)) {
    for (const NodeId operand : node.operands) latest = std::max(latest, anchors[operand]);
  }
  return latest;
}

std::optional<Layout> ThroughInverse(const Node& view, const Shape& operand_shape,
                                     const Layout& onto) {
  const Shape& shape = view.type.shape;
  if (!IsPermutation(shape, view.layout, ElementCount(operand_shape))) return std::nullopt;
  // With its axes sorted by stride and none reversed, the view is in the operand's order.
  Shape axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(),
                    [&](int64_t axis) { return std::abs(view.layout.strides[axis]); });
  Shape sorted_shape;
  Layout sorted{.offset = onto.offset};
  for (const int64_t axis : axes) {
    const bool reversed = view.layout.strides[axis] < 0;
    if (reversed) sorted.offset += (shape[axis] - 1) * onto.strides[axis];
    sorted_shape.push_back(shape[axis]);
    sorted.strides.push_back(reversed ? -onto.strides[axis] : onto.strides[axis]);
  }
  return Compose(operand_shape, DenseLayout(operand_shape), sorted_shape, sorted);
}

absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerNode = 100;
  for (; !nodes.empty(); nodes.pop_back()) {
    HP_RETURN_IF_ERROR(meter.Spend(kNanosecondsPerNode));
    meter.Release(nodes.back().footprint_bytes());
  }
  return absl::OkStatus();
}

absl::Status Simplify(Graph& graph, CompileMeter& meter) {
  // For the table of known nodes, and for their new ids.
  MemoryCharge charge(meter, std::ssize(graph.nodes) * 2 * kGrowingBytes<NodeId>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  Simplifier simplifier(graph.nodes.size(), charge);
  std::vector<NodeId> renamed;
  renamed.reserve(graph.nodes.size());
  // A top-k over rows of length 1 folds to the row itself and index 0. Later passes rely on that,
  // since they drop unit axes.
  const auto ranks_one = [&](const Node& node) {
    return node.kind == NodeKind::kTopIndices &&
           graph.nodes[node.operands[0]].type.shape.back() == 1;
  };
  for (const Node& original : graph.nodes) {
    HP_RETURN_IF_ERROR(meter.Spend(NanosecondsFor(original)));
    if (ranks_one(original)) {
      renamed.push_back(simplifier.Constant(original.type, {}));
      continue;
    }
    Node node = original;
    if (node.kind == NodeKind::kTopValues && ranks_one(graph.nodes[node.operands[0]])) {
      node.kind = NodeKind::kRetype;
      node.operands = graph.nodes[node.operands[0]].operands;
    }
    for (NodeId& operand : node.operands) operand = renamed[operand];
    renamed.push_back(simplifier.Add(std::move(node)));
  }
  for (Graph::Output& output : graph.outputs) output.node = renamed[output.node];
  HP_RETURN_IF_ERROR(FreeNodes(graph.nodes, meter));
  graph.nodes = simplifier.TakeNodes();
  return absl::OkStatus();
}

}  // namespace halfpipe
