#include "kernels/compiler/planner/simplify/byte_factors.h"

#include <optional>
#include <utility>

#include "kernels/compiler/planner/simplify/sources.h"

namespace halfpipe {
namespace {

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

NodeId WithoutByteCasts(const Nodes& nodes, NodeId factor, AddNode add) {
  int visits = kMaxParts * kMaxWalkDepth;
  const std::optional<DType> dtype = ByteTypeOf(nodes, factor, visits);
  return dtype ? AsBytes(nodes, factor, *dtype, add) : factor;
}

}  // namespace halfpipe
