#include "kernels/compiler/planner/simplify/attend_by_parts.h"

#include <utility>

#include "kernels/compiler/planner/simplify/sources.h"

namespace halfpipe {

std::optional<NodeId> AttendByParts(const Nodes& nodes, const Node& attention,
                                    const Tactics& tactics, AddNode add) {
  const size_t batch_rank = attention.type.shape.size() - 2;
  for (const NodeId id : {attention.operands[1], attention.operands[2]}) {
    const Source source = SourceOf(nodes, id);
    if (!IsWorthLoading(nodes, source.node, tactics)) continue;
    const std::optional<Parts> found = PartsOf(nodes, nodes[id].type.shape, source);
    if (!found || found->seam_axis.value_or(batch_rank) >= batch_rank) continue;

    const size_t axis = *found->seam_axis;
    Node joined{.kind = NodeKind::kConcat,
                .type = attention.type,
                .exact = attention.exact,
                .index = static_cast<int>(axis)};
    for (const Parts::Part& part : found->parts) {
      Node share = attention;
      share.type.shape[axis] = part.end - part.begin;
      for (NodeId& operand : share.operands) {
        operand = add(SliceOf(nodes, operand, axis, part.begin, part.end));
      }
      joined.operands.push_back(add(std::move(share)));
    }
    return add(std::move(joined));
  }
  return std::nullopt;
}

}  // namespace halfpipe
