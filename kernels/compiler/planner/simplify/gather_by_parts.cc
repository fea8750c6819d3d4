#include "kernels/compiler/planner/simplify/gather_by_parts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/compiler/graph/checked_indices.h"
#include "kernels/compiler/planner/simplify/sources.h"

namespace halfpipe {
namespace {

// Where the parts divide the gathered axis, each one is read for every element of the result.
constexpr int64_t kMostGatheredParts = 8;

class GatherSplitter {
 public:
  GatherSplitter(const Nodes& nodes, const Node& gather, AddNode add)
      : nodes_(nodes), gather_(gather), shape_(gather.type.shape), add_(add) {}

  // The parts divide the gathered axis. Every part is read at the nearest index that it has, and
  // the right one is then selected.
  NodeId Select(const std::vector<Parts::Part>& parts) const {
    const NodeId index = CheckedIndex();
    NodeId result = kNoNode;
    for (const Parts::Part& part : parts) {
      const SymInt length = part.end - part.begin;
      NodeId local = WithConstant(Op::kIntSubtract, index, part.begin);
      local = WithConstant(Op::kIntMinimum, WithConstant(Op::kIntMaximum, local, 0), length - 1);
      const NodeId picked =
          GatherFrom({part.source.node, part.FromBegin(shape_.size())}, Spread(local), length);
      if (result == kNoNode) {
        result = picked;
        continue;
      }
      const NodeId is_earlier = Spread(WithConstant(Op::kIntLess, index, part.begin));
      result = add_({.kind = NodeKind::kApply,
                     .type = gather_.type,
                     .exact = gather_.exact,
                     .operands = {is_earlier, result, picked},
                     .op = IsInteger(gather_.type.dtype) ? Op::kIntWhere : Op::kWhere});
    }
    return result;
  }

  // The parts divide `axis` of the result, which is then a concat of gathers.
  NodeId Join(const std::vector<Parts::Part>& parts, size_t axis) const {
    Node joined{.kind = NodeKind::kConcat,
                .type = gather_.type,
                .exact = gather_.exact,
                .index = static_cast<int>(axis)};
    for (const Parts::Part& part : parts) {
      const NodeId indices = add_(SliceOf(nodes_, gather_.operands[1], axis, part.begin, part.end));
      joined.operands.push_back(
          GatherFrom({part.source.node, part.FromBegin(axis)}, indices, gather_.index_limit));
    }
    return add_(std::move(joined));
  }

  // The last stride of the table's layout is that of the gathered axis.
  NodeId GatherFrom(Source table, NodeId indices, SymInt limit) const {
    const Node& source = nodes_[table.node];
    const SymShape& shape = nodes_[indices].type.shape;
    const SymInt stride = table.layout.strides.back();
    table.layout.strides.pop_back();
    const NodeId picked = add_({.kind = NodeKind::kGather,
                                .type = {source.type.dtype, shape},
                                .exact = source.exact,
                                .operands = {table.node, indices},
                                .layout = WithoutUnitStrides(shape, std::move(table.layout)),
                                .index_stride = stride,
                                .index_limit = limit});
    return add_({.kind = NodeKind::kRetype,
                 .type = {gather_.type.dtype, shape},
                 .exact = gather_.exact,
                 .operands = {picked}});
  }

 private:
  static SymLayout WithoutUnitStrides(const SymShape& shape, SymLayout layout) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) layout.strides[axis] = 0;
    }
    return layout;
  }

  NodeId View(NodeId x, const SymShape& shape, const SymLayout& layout) const {
    return add_({.kind = NodeKind::kView,
                 .type = {nodes_[x].type.dtype, shape},
                 .operands = {x},
                 .layout = WithoutUnitStrides(shape, layout)});
  }
  NodeId Spread(NodeId x) const { return View(x, shape_, DenseLayout(nodes_[x].type.shape)); }

  NodeId Apply(Op op, std::vector<NodeId> operands) const {
    const SymType type{op == Op::kIntLess ? DType::kBool : DType::kI64,
                       nodes_[operands[0]].type.shape};
    return add_(
        {.kind = NodeKind::kApply, .type = type, .operands = std::move(operands), .op = op});
  }
  NodeId WithConstant(Op op, NodeId x, SymInt value) const {
    return Apply(op, {x, add_({.type = {DType::kI64, nodes_[x].type.shape}, .constant = value})});
  }

  // The indices without their broadcast axes, counted from the start. One that is out of range is
  // reported, just as the gather would have.
  NodeId CheckedIndex() const {
    const Source source = SourceOf(nodes_, gather_.operands[1]);
    SymShape shape = shape_;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (source.layout.strides[axis] == 0) shape[axis] = 1;
    }
    return AddCheckedIndices(nodes_, View(source.node, shape, source.layout), gather_.index_limit,
                             add_);
  }

  const Nodes& nodes_;
  const Node& gather_;
  const SymShape& shape_;
  const AddNode add_;
};

}  // namespace

std::optional<NodeId> GatherByParts(const Nodes& nodes, const Node& gather, AddNode add) {
  Source table{gather.operands[0], gather.layout};
  SymShape shape = gather.type.shape;
  shape.push_back(gather.index_limit);
  table.layout.strides.push_back(gather.index_stride);
  const std::optional<Parts> found = PartsOf(nodes, shape, table);
  if (!found) return std::nullopt;
  const std::vector<Parts::Part>& parts = found->parts;
  // Splitting those again would multiply the nodes at every level.
  const auto is_concat = [&](const Parts::Part& part) {
    return nodes[part.source.node].kind == NodeKind::kConcat;
  };
  if (std::ssize(parts) > kMostGatheredParts || std::ranges::any_of(parts, is_concat)) {
    return std::nullopt;
  }

  const GatherSplitter splitter(nodes, gather, add);
  if (!found->seam_axis) {
    return splitter.GatherFrom(parts[0].source, gather.operands[1], gather.index_limit);
  }
  if (*found->seam_axis + 1 < shape.size()) return splitter.Join(parts, *found->seam_axis);
  if (gather.type.elements() * std::ssize(parts) > nodes[table.node].type.elements()) {
    return std::nullopt;
  }
  return splitter.Select(parts);
}

}  // namespace halfpipe
