#include "kernels/compiler/planner/simplify/graph_editor.h"

#include <utility>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

// Whether a node might read less than all of its first operand.
bool ReadsPart(const Node& node, const Node& operand) {
  if (node.kind == NodeKind::kGather) return node.index_stride != 0;
  if (node.kind != NodeKind::kView) return false;
  SymInt distinct = 1;
  for (size_t axis = 0; axis < node.type.shape.size(); ++axis) {
    if (node.layout.strides[axis] != 0) distinct *= node.type.shape[axis];
  }
  return distinct < operand.type.elements();
}

}  // namespace

GraphEditor::GraphEditor(Graph& graph, CompileMeter& meter)
    : nodes_(graph.nodes), charge_(meter, std::ssize(nodes_) * (kBytes<Origin> + kBytes<Users>)) {
  constexpr int64_t kNanosecondsPerNode = 80;
  if (!meter.Spend(0).ok()) return;
  origins_.reserve(nodes_.size());
  users_.reserve(nodes_.size());
  for (const Node& node : nodes_) {
    if (!meter.Spend(kNanosecondsPerNode).ok()) return;
    origins_.push_back(OriginOf(node, origins_));
    users_.emplace_back();
  }
  for (const Graph::Output& output : graph.outputs) users_[output.node].need_whole = true;
}

bool GraphEditor::has_room() const {
  constexpr size_t kGrowth = 4;
  constexpr size_t kSmallGraph = 4096;
  return nodes_.size() < kGrowth * origins_.size() + kSmallGraph;
}

GraphEditor::Users GraphEditor::Visit(NodeId id) {
  HP_DCHECK(id + 1 == std::ssize(users_));
  Users users = std::move(users_[id]);
  users_.pop_back();
  position_ = nodes_[id].position;
  charge_.Add(-HeapBytes(users.readers));
  return users;
}

void GraphEditor::NoteUses(Reader user) {
  const Node& node = nodes_[user.node];
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Node& operand = nodes_[node.operands[i]];
    if (node.operands[i] >= std::ssize(users_) || operand.operands.empty()) continue;
    Users& users = users_[node.operands[i]];
    if (i > 0 || !(ReadsPart(node, operand) || (user.is_block && node.kind == NodeKind::kView))) {
      users.need_whole = true;
      continue;
    }
    const int64_t before = HeapBytes(users.readers);
    users.readers.push_back(user);
    charge_.Add(HeapBytes(users.readers) - before);
  }
}

void GraphEditor::Replace(NodeId id, Node node) {
  if (node.position == kNoPosition) node.position = nodes_[id].position;
  meter().Release(nodes_[id].footprint_bytes());
  nodes_[id] = std::move(node);
  meter().Hold(nodes_[id].footprint_bytes());
}

NodeId GraphEditor::Append(Node node) {
  constexpr int64_t kNanosecondsPerNode = 1000;
  if (node.position == kNoPosition) node.position = position_;
  meter().Hold(nodes_.emplace_back(std::move(node)).footprint_bytes());
  meter().Spend(kNanosecondsPerNode).IgnoreError();  // the loop over the nodes reports it
  return static_cast<NodeId>(nodes_.size()) - 1;
}

NodeId GraphEditor::Add(Node node) {
  const NodeId id = Append(std::move(node));
  NoteUses({id});
  return id;
}

Node GraphEditor::ViewOf(NodeId id, SymShape shape, SymLayout layout) const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) layout.strides[axis] = 0;
  }
  return {.kind = NodeKind::kView,
          .type = {nodes_[id].type.dtype, std::move(shape)},
          .exact = nodes_[id].exact,
          .operands = {id},
          .layout = std::move(layout)};
}

NodeId GraphEditor::Reshape(NodeId id, const SymShape& shape) {
  return Add(ViewOf(id, shape, DenseLayout(shape)));
}

Node GraphEditor::ReaderOf(const Pick& pick) {
  const Selection& selection = pick.selection;
  Node reader = ViewOf(pick.node, selection.shape, selection.layout);
  if (!selection.index) return reader;
  const auto& [source, stride, limit] = *selection.index;
  reader.kind = NodeKind::kGather;
  reader.operands.push_back(Add(ViewOf(source.node, selection.shape, source.layout)));
  reader.index_stride = stride;
  reader.index_limit = limit;
  return reader;
}

NodeId GraphEditor::Read(Pick pick) {
  pick = std::move(pick).BelowViews(nodes_);
  const SymShape shape = pick.selection.shape;
  const Shape order = pick.selection.MovingAxes();
  pick.selection = pick.selection.Permuted(order);
  const NodeId reader = Append(ReaderOf(pick));
  NoteUses({reader, pick.selection.is_block, pick.selection.row_axis});
  SymLayout layout = Unpermuted(shape, order);
  if (shape == pick.selection.shape && IsDense(shape, layout)) return reader;
  return Add(ViewOf(reader, shape, std::move(layout)));
}

}  // namespace halfpipe
