#include "kernels/compiler/planner/simplify/sources.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

// Whether loading the operand gives the node's own lanes. A bool is left out, so that the type of a
// buffer always tells a bool from a number.
bool IsWideningCast(const Node& node, const Nodes& nodes) {
  return node.kind == NodeKind::kRetype && nodes[node.operands[0]].type.dtype != DType::kBool;
}

// Appends the parts of a concat, with nested concats along the same axis opened up. Returns false
// if there are more than `most`.
bool FlattenConcat(const Nodes& nodes, const Node& concat, int depth, size_t most,
                   std::vector<NodeId>& parts) {
  for (const NodeId part : concat.operands) {
    const Node& inner = nodes[IsWideningCast(nodes[part], nodes) ? nodes[part].operands[0] : part];
    if (inner.kind == NodeKind::kConcat && inner.index == concat.index && depth > 0) {
      if (!FlattenConcat(nodes, inner, depth - 1, most, parts)) return false;
    } else {
      if (parts.size() == most) return false;
      parts.push_back(part);
    }
  }
  return true;
}

// Whether the node has its operand's values, if those are bytes.
bool IsCastToNumber(const Node& node) {
  if (node.kind != NodeKind::kApply) return node.kind == NodeKind::kRetype;
  return node.op == Op::kIntToF32 || node.op == Op::kIntToF16 || node.op == Op::kIntToBf16 ||
         node.op == NarrowingOp(node.type.dtype);
}

bool OnlyMoves(const Node& node) {
  return node.kind == NodeKind::kView || node.kind == NodeKind::kGather ||
         node.kind == NodeKind::kConcat;
}

// How many of the node's operands supply its values. A gather's indices come after those.
size_t ValueOperands(const Node& node) {
  return node.kind == NodeKind::kConcat ? node.operands.size() : 1;
}

// The one type of the bytes that the node's values are. `visits` bounds the search.
std::optional<DType> ByteTypeOf(const Nodes& nodes, NodeId id, int& visits) {
  const Node& node = nodes[id];
  if (--visits < 0) return std::nullopt;
  if (IsByte(node.type.dtype)) return node.type.dtype;
  if (!IsCastToNumber(node) && !OnlyMoves(node)) return std::nullopt;
  const std::optional<DType> first = ByteTypeOf(nodes, node.operands.front(), visits);
  for (size_t i = 1; first && i < ValueOperands(node); ++i) {
    if (ByteTypeOf(nodes, node.operands[i], visits) != first) return std::nullopt;
  }
  return first;
}

NodeId AsBytes(const Nodes& nodes, NodeId id, DType dtype, AddNode add) {
  if (nodes[id].type.dtype == dtype) return id;
  if (!OnlyMoves(nodes[id])) return AsBytes(nodes, nodes[id].operands.front(), dtype, add);
  Node moved = nodes[id];
  for (size_t i = 0; i < ValueOperands(moved); ++i) {
    moved.operands[i] = AsBytes(nodes, moved.operands[i], dtype, add);
  }
  moved.type.dtype = dtype;
  moved.exact = true;
  return add(std::move(moved));
}

}  // namespace

Source SourceOf(const Nodes& nodes, NodeId id) {
  const SymShape& shape = nodes[id].type.shape;
  SymLayout layout = DenseLayout(shape);
  for (int depth = 0; depth < kMaxWalkDepth; ++depth) {
    const Node& node = nodes[id];
    if (node.kind == NodeKind::kView) {
      std::optional<SymLayout> composed = Compose(shape, layout, node.type.shape, node.layout);
      if (!composed) break;
      layout = *std::move(composed);
    } else if (!IsWideningCast(node, nodes)) {
      break;
    }
    id = node.operands[0];
  }
  return {id, layout};
}

std::optional<Parts> PartsOf(const Nodes& nodes, const SymShape& shape, const Source& concat,
                             size_t most_parts) {
  const Node& node = nodes[concat.node];
  std::vector<NodeId> ids;
  if (!FlattenConcat(nodes, node, kMaxWalkDepth, most_parts, ids)) return std::nullopt;
  const SymShape& whole = node.type.shape;
  const std::optional<SymLayout> position =
      Compose(shape, concat.layout, whole, CoordinateLayout(whole, node.index));
  if (!position) return std::nullopt;

  Parts result;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (position->strides[axis] == 0) continue;
    if (result.seam_axis || position->strides[axis] != 1) return std::nullopt;
    result.seam_axis = axis;
  }
  const SymInt length = result.seam_axis ? shape[*result.seam_axis] : 1;
  SymInt next = 0;
  for (const NodeId id : ids) {
    const SymInt start = std::exchange(next, next + nodes[id].type.shape[node.index]);
    const SymInt begin = Max(start - position->offset, 0);
    const SymInt end = Min(next - position->offset, length);
    if (begin >= end) continue;
    // Extends the part's layout over the whole concat, as if the part began at index 0.
    Source part = SourceOf(nodes, id);
    part.layout.offset -= start * part.layout.strides[node.index];
    std::optional<SymLayout> seen = Compose(shape, concat.layout, whole, part.layout);
    if (!seen) return std::nullopt;
    result.parts.push_back({{part.node, *std::move(seen)}, begin, end});
  }
  if (result.parts.size() == 1) result.seam_axis.reset();
  return result;
}

bool IsWorthLoading(const Nodes& nodes, NodeId id, const Tactics& tactics) {
  std::vector<NodeId> parts;
  if (nodes[id].kind != NodeKind::kConcat ||
      !FlattenConcat(nodes, nodes[id], kMaxWalkDepth, kMaxParts, parts)) {
    return false;
  }
  SymInt bytes = 0;
  for (const NodeId part : parts) {
    if (!IsInMemory(nodes[SourceOf(nodes, part).node])) continue;
    bytes += nodes[part].type.elements() * SizeOf(nodes[part].type.dtype);
  }
  return bytes >= tactics.least_loaded_concat_bytes;
}

NodeId WithoutByteCasts(const Nodes& nodes, NodeId factor, AddNode add) {
  int visits = kMaxParts * kMaxWalkDepth;
  const std::optional<DType> dtype = ByteTypeOf(nodes, factor, visits);
  return dtype ? AsBytes(nodes, factor, *dtype, add) : factor;
}

}  // namespace halfpipe
