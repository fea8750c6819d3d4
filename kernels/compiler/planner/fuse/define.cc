#include "kernels/compiler/planner/fuse/define.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/compiler/planner/fuse/factors.h"

namespace halfpipe {
namespace {

absl::string_view LabelOf(const Node& node) {
  if (!node.origin.empty()) return node.origin;
  if (node.kind == NodeKind::kGather) return "gather";
  if (node.kind != NodeKind::kReduce) return InfoOf(node.op).name;
  return node.op == Op::kAdd || node.op == Op::kIntAdd ? "sum" : InfoOf(node.op).name;
}

SymShape RowShapeOf(const Node& reduce, const Node& operand) {
  const SymShape& shape = operand.type.shape;
  return WithoutUnitAxes(SymShape(shape.end() - reduce.index, shape.end()));
}

class Definer {
 public:
  Definer(FusionState& state, const Tactics& tactics)
      : state_(state), nodes_(state.nodes()), tactics_(tactics) {}

  bool Run(NodeId id, Use use) {
    const Node& node = nodes_[id];
    Group::Term term = state_.TermOf(use);
    term.instruction = {.op = node.op, .lane = LaneOf(node.type.dtype)};
    term.position = node.position;
    if (!Define(node, use.group, term)) return false;
    state_.TermOf(use) = std::move(term);
    return true;
  }

 private:
  using Kind = Instruction::Kind;

  bool Define(const Node& node, int group, Group::Term& term) {
    Instruction& instruction = term.instruction;
    switch (node.kind) {
      case NodeKind::kConstant:
        term.constant = node.constant;
        return true;
      case NodeKind::kIota:
        instruction.kind = Kind::kIota;
        term.access.layout = term.layout;
        return true;
      case NodeKind::kRetype:
        term.alias = state_.Require(group, node.operands[0], term.layout);
        return true;
      case NodeKind::kApply:
      case NodeKind::kLookup:
        instruction.kind = node.kind == NodeKind::kApply ? Kind::kApply : Kind::kLookup;
        if (node.kind == NodeKind::kLookup) instruction.dtype = node.type.dtype;
        for (size_t i = 0; i < node.operands.size(); ++i) {
          instruction.operands[i] = state_.Require(group, node.operands[i], term.layout);
        }
        term.label = LabelOf(node);
        return true;
      case NodeKind::kView:
      case NodeKind::kGather:
        return DefineStrided(node, group, term);
      case NodeKind::kContains:
        DefineContains(node, group, term);
        return true;
      case NodeKind::kProduct:
        return DefineProduct(node, group, term);
      case NodeKind::kAttention:
        return DefineAttention(node, group, term);
      case NodeKind::kConv:
      case NodeKind::kPool:
        return DefineSliding(node, group, term);
      case NodeKind::kConcat:
        return DefineConcat(group, term);
      case NodeKind::kReduce:
        return DefineReduce(node, group, term);
      // These are always in memory by the time that a group reads them.
      case NodeKind::kBinding:
      case NodeKind::kLiteral:
      case NodeKind::kTopIndices:
      case NodeKind::kTopValues:
      case NodeKind::kScan:
      case NodeKind::kSort:
      case NodeKind::kArgsort:
      case NodeKind::kScatter:
        break;
    }
    return false;
  }

  bool DefineStrided(const Node& node, int group, Group::Term& term) {
    const std::optional<SymLayout> layout =
        Compose(state_.group(group).shape(), term.layout, node.type.shape, node.layout);
    if (!layout) return false;
    if (node.kind == NodeKind::kView) {
      term.alias = state_.Require(group, node.operands[0], *layout);
      return true;
    }
    Source table{node.operands[0], *layout};
    table.layout.strides.push_back(node.index_stride);
    const BufferId buffer = state_.ReadFromMemory(table, group);
    term.access = {buffer, table.layout, node.index_limit, table.layout.strides.back()};
    term.access.layout.strides.pop_back();
    term.instruction.kind = Kind::kGather;
    term.instruction.dtype = state_.TypeOf(term.access.buffer);
    term.instruction.operands[0] = state_.Require(group, node.operands[1], term.layout);
    term.label = LabelOf(node);
    return true;
  }

  void DefineContains(const Node& node, int group, Group::Term& term) {
    const NodeId set = node.operands[0];
    const SymLayout start{0, SymShape(term.layout.strides.size(), 0)};
    term.access = {state_.BufferOf(set, group), start, nodes_[set].type.elements(), 1};
    term.instruction.kind = Kind::kContains;
    term.instruction.dtype = DType::kI64;
    term.instruction.operands[0] = state_.Require(group, node.operands[1], term.layout);
    term.label = LabelOf(node);
  }

  bool DefineProduct(const Node& node, int index, Group::Term& term) {
    Group& group = state_.group(index);
    if (!group.takes_product()) return false;
    std::optional<Group::Product> product = FindFactors(nodes_, node, group, term.layout, tactics_);
    if (!product) return false;
    state_.ReadFromMemory(product->left, index);
    state_.ReadFromMemory(product->right, index);
    group.SetProduct(*std::move(product));
    term.instruction.kind = Kind::kReceive;
    return true;
  }

  bool DefineAttention(const Node& node, int index, Group::Term& term) {
    Group& group = state_.group(index);
    std::optional<Group::Attention> found = FindAttentionOperands(nodes_, node, group, term.layout);
    if (!found) return false;
    for (Operand* operand : {&found->query, &found->keys, &found->values}) {
      state_.ReadFromMemory(*operand, index);
    }
    if (found->mask) state_.ReadFromMemory(*found->mask, index);
    group.SetKind(*std::move(found));
    term.instruction.kind = Kind::kReceive;
    return true;
  }

  bool DefineSliding(const Node& node, int index, Group::Term& term) {
    Group& group = state_.group(index);
    std::optional<Group::Sliding> found = FindSlidingOperands(nodes_, node, group, term.layout);
    if (!found) return false;
    state_.ReadFromMemory(found->input.operand, index);
    if (found->weights) state_.ReadFromMemory(found->weights->operand, index);
    group.SetKind(*std::move(found));
    term.instruction.kind = Kind::kReceive;
    return true;
  }

  bool DefineConcat(int group, Group::Term& term) {
    std::optional<Parts> found =
        PartsOf(nodes_, state_.group(group).shape(), {term.node, term.layout});
    if (!found) return false;
    if (!found->seam_axis) {
      const Source& only = found->parts[0].source;
      term.alias = state_.Require(group, only.node, only.layout);
      return true;
    }
    term.concat = {*std::move(found)};
    state_.ReadFromMemory(term.concat, group);
    term.instruction.kind = Kind::kLoadParts;
    term.instruction.dtype = LaneType(term.instruction.lane);
    term.label = "concat";
    return true;
  }

  bool DefineReduce(const Node& node, int index, Group::Term& term) {
    Group& group = state_.group(index);
    const SymShape row_shape = RowShapeOf(node, nodes_[node.operands[0]]);
    if (!group.CanReduce(term.layout, row_shape)) return false;
    group.StartReducing(term.layout, row_shape);
    term.layout.strides.resize(group.shape().size(), 0);

    const SymInt row_length = ElementCount(row_shape);
    SymLayout rows = term.layout;
    rows.offset *= row_length;
    for (SymInt& stride : rows.strides) stride *= row_length;
    std::ranges::copy_backward(DenseLayout(row_shape).strides, rows.strides.end());
    term.instruction.kind = Kind::kReduce;
    term.instruction.operands[0] = state_.Require(index, node.operands[0], rows);
    term.label = LabelOf(node);
    return true;
  }

  FusionState& state_;
  const Nodes& nodes_;
  const Tactics& tactics_;
};

}  // namespace

bool TryDefine(FusionState& state, NodeId id, Use use, const Tactics& tactics) {
  return Definer(state, tactics).Run(id, use);
}

}  // namespace halfpipe
