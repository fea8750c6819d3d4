#include "kernels/compiler/planner/fuse/writers.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

// Reorders the sizes or strides of a scan or a sort, so that its own axis comes last.
SymShape WithAxisLast(const Node& node, SymShape items) {
  std::rotate(items.begin() + node.index, items.begin() + node.index + 1, items.end());
  return items;
}

void SetUpTopK(FusionState& state, NodeId id, int index) {
  const Node& node = state.nodes()[id];
  const SymType& type = state.nodes()[node.operands[0]].type;
  BufferId values = state.demand(id).top_values;
  if (values == kNoBuffer) {
    values = state.AddBuffer(Buffer::Role::kComputed, 0, LaneType(LaneOf(type.dtype)),
                             node.type.elements());
  }
  Group& group = state.group(index);
  const SymLayout ranks = group.Squeeze(type.shape, DenseLayout(node.type.shape));
  const int term =
      state.Require(index, node.operands[0], group.Squeeze(type.shape, DenseLayout(type.shape)));
  group.SetKind(
      Group::TopK{term, node.type.shape.back(), {values, ranks}, {state.BufferOf(id), ranks}},
      /*row_rank=*/1);
}

void SetUpRows(FusionState& state, NodeId id, int index) {
  const Node& node = state.nodes()[id];
  const Node& operand = state.nodes()[node.operands[0]];
  Group& group = state.group(index);
  const SymLayout layout = group.Squeeze(
      group.source_shape(), {0, WithAxisLast(node, DenseLayout(node.type.shape).strides)});
  Group::Rows rows{state.Require(index, node.operands[0], layout), {state.BufferOf(id), layout}};
  if (node.kind == NodeKind::kScan) {
    rows.step = ScanStep{{}, node.op};
  } else {
    rows.step = SortStep{
        {}, operand.exact ? operand.type.dtype : DType::kF32, node.kind == NodeKind::kArgsort};
  }
  group.SetKind(std::move(rows), /*row_rank=*/1);
}

void SetUpScatter(FusionState& state, NodeId id, int index) {
  const Nodes& nodes = state.nodes();
  const Node& node = nodes[id];
  Group& group = state.group(index);
  const SymLayout dense = DenseLayout(group.shape());
  group.AddStore(state.Require(index, node.operands[0], dense), {state.BufferOf(id), dense});
  const auto in_memory = [&](NodeId operand) {
    Source source = SourceOf(nodes, operand);
    source.layout.strides.insert(source.layout.strides.begin(), group.shape().size(), 0);
    Operand whole{Parts::Whole(std::move(source))};
    state.ReadFromMemory(whole, index);
    return whole;
  };
  group.SetKind(Group::Scatter{.adds = node.index != 0,
                               .ids = in_memory(node.operands[1]),
                               .updates = in_memory(node.operands[2]),
                               .count = nodes[node.operands[1]].type.shape[0],
                               .height = node.type.shape[0],
                               .width = node.type.shape[1]},
                static_cast<int>(group.shape().size()));
}

}  // namespace

SymShape IndexSpaceOf(const Nodes& nodes, const Node& writer) {
  if (writer.kind == NodeKind::kTopIndices || writer.kind == NodeKind::kScatter) {
    return nodes[writer.operands[0]].type.shape;
  }
  return WithAxisLast(writer, writer.type.shape);
}

void SetUpWriter(FusionState& state, NodeId id, int group) {
  const NodeKind kind = state.nodes()[id].kind;
  state.group(group).set_writer_position(state.nodes()[id].position);
  if (kind == NodeKind::kTopIndices) return SetUpTopK(state, id, group);
  if (kind == NodeKind::kScatter) return SetUpScatter(state, id, group);
  SetUpRows(state, id, group);
}

}  // namespace halfpipe
