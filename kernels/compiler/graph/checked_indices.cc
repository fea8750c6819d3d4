#include "kernels/compiler/graph/checked_indices.h"

#include <utility>
#include <vector>

namespace halfpipe {

NodeId AddCheckedIndices(const Nodes& nodes, NodeId indices, SymInt limit,
                         absl::FunctionRef<NodeId(Node)> add) {
  const SymType type{DType::kI64, nodes[indices].type.shape};
  const auto apply = [&](Op op, std::vector<NodeId> operands) {
    return add({.kind = NodeKind::kApply,
                .type = {InfoOf(op).is_predicate() ? DType::kBool : DType::kI64, type.shape},
                .operands = std::move(operands),
                .op = op});
  };
  const NodeId wide = add({.kind = NodeKind::kRetype, .type = type, .operands = {indices}});
  // Only a gather checks indices. With a stride of 0, they all lead to the same zero.
  const NodeId zeros = add({.kind = NodeKind::kGather,
                            .type = type,
                            .operands = {add({.type = {DType::kI64, {1}}}), wide},
                            .layout = {0, SymShape(type.shape.size(), 0)},
                            .index_limit = limit});
  const NodeId is_negative = apply(Op::kIntLess, {wide, zeros});
  const NodeId from_end = apply(Op::kIntAdd, {wide, add({.type = type, .constant = limit})});
  return apply(Op::kIntWhere, {is_negative, from_end, wide});
}

}  // namespace halfpipe
