#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {
namespace {

using Operands = std::vector<const Node*>;

bool StaysInside(const Node& node, const Node& source) {
  const SymShape& shape = node.type.shape;
  if (node.layout.strides.size() != shape.size() || node.type.dtype != source.type.dtype) {
    return false;
  }
  if (node.type.elements() == 0) return true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 && node.layout.strides[axis] != 0) return false;
  }
  const auto extent = ExtentOf(shape, node.layout);
  const SymInt gathered = Max(node.index_limit - 1, 0) * node.index_stride;
  return extent.lowest >= 0 && extent.highest + gathered < source.type.elements();
}

bool IsValidApply(const Node& node, const Operands& operands) {
  const OpInfo& info = InfoOf(node.op);
  if (std::ssize(operands) != info.arity()) return false;
  for (int i = 0; i <= info.arity(); ++i) {
    const SymType& type = i < info.arity() ? operands[i]->type : node.type;
    if (type.shape != node.type.shape || LaneOf(type.dtype) != info.lane(i)) return false;
    if (info.signature[i] == 'b' && type.dtype != DType::kBool) return false;
  }
  return true;
}

bool IsValidConcat(const Node& node, const Operands& operands) {
  SymInt length = 0;
  for (const Node* part : operands) {
    SymType widened = part->type;
    length += widened.shape[node.index];
    widened.shape[node.index] = node.type.shape[node.index];
    if (widened != node.type) return false;
  }
  return length == node.type.shape[node.index];
}

bool IsValidProduct(const Node& node, const Node& left, const Node& right) {
  const size_t rank = node.type.shape.size();
  if (rank < 2 || left.type.shape.empty() || left.type.shape.back() == 0) return false;
  SymShape left_shape = node.type.shape;
  SymShape right_shape = node.type.shape;
  left_shape[rank - 1] = right_shape[rank - 2] = left.type.shape.back();
  return left.exact && right.exact && IsFloat(left.type.dtype) && IsFloat(right.type.dtype) &&
         left.type.shape == left_shape && right.type.shape == right_shape;
}

bool IsValidAttention(const Node& node, const Operands& operands) {
  const SymShape& shape = node.type.shape;
  if (shape.size() < 2 || operands.size() < 3 || operands[1]->type.shape.size() < 2) return false;
  const auto has_matrices = [&](const Node* operand, SymInt rows, SymInt columns) {
    SymShape expected(shape.begin(), shape.end() - 2);
    expected.insert(expected.end(), {rows, columns});
    return operand->type.shape == expected && rows > 0 && columns > 0;
  };
  const auto is_exact_float = [](const Node* operand) {
    return operand->exact && IsFloat(operand->type.dtype);
  };
  const SymInt queries = shape.rbegin()[1];
  const SymInt keys = operands[1]->type.shape.rbegin()[1];
  const SymInt depth = operands[1]->type.shape.back();
  return std::all_of(operands.begin(), operands.begin() + 3, is_exact_float) &&
         has_matrices(operands[0], queries, depth) && has_matrices(operands[1], keys, depth) &&
         has_matrices(operands[2], keys, shape.back()) &&
         (operands.size() == 3 ||
          (has_matrices(operands[3], queries, keys) && !IsInteger(operands[3]->type.dtype)));
}

// A node may have more axes than a tensor, since attention splits its heads into two.
bool HasValidSizes(SymShape shape) {
  if (shape.size() == kMaxRank + 1) {
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  return CheckShape(shape).ok();
}

bool IsValidReduce(const Node& node, const Node& source) {
  SymShape kept = source.type.shape;
  if (node.index < 1 || node.index > std::ssize(kept)) return false;
  if (ElementCount(SymShape(kept.end() - node.index, kept.end())) == 0) return false;
  std::fill_n(kept.rbegin(), node.index, 1);
  return kept == node.type.shape && InfoOf(node.op).result_lane() == LaneOf(source.type.dtype);
}

bool IsValid(const Graph& graph, const Node& node, const Operands& operands) {
  switch (node.kind) {
    case NodeKind::kBinding:
      return graph.bindings[node.index].type == HintOf(node.type);
    case NodeKind::kLiteral:
      return graph.literals[node.index].type() == HintOf(node.type);
    case NodeKind::kConstant:
    case NodeKind::kIota:
      return operands.empty();
    case NodeKind::kView:
      return StaysInside(node, *operands[0]);
    case NodeKind::kGather:
      return StaysInside(node, *operands[0]) && IsInteger(operands[1]->type.dtype) &&
             operands[1]->type.shape == node.type.shape;
    case NodeKind::kContains:
      return operands[0]->type.dtype == DType::kI64 && node.type.dtype == DType::kBool &&
             operands[1]->type == SymType{DType::kI64, node.type.shape};
    case NodeKind::kConcat:
      return IsValidConcat(node, operands);
    case NodeKind::kRetype:
      return operands[0]->type.shape == node.type.shape &&
             LaneOf(operands[0]->type.dtype) == LaneOf(node.type.dtype);
    case NodeKind::kApply:
      return IsValidApply(node, operands);
    case NodeKind::kLookup:
      return IsHalf(node.type.dtype) && operands[0]->exact && operands[0]->type == node.type;
    case NodeKind::kProduct:
      return IsValidProduct(node, *operands[0], *operands[1]);
    case NodeKind::kAttention:
      return IsValidAttention(node, operands);
    case NodeKind::kReduce:
      return IsValidReduce(node, *operands[0]);
    case NodeKind::kTopIndices:
      return node.type.shape.back() <= operands[0]->type.shape.back();
    case NodeKind::kTopValues:
      return operands[0]->kind == NodeKind::kTopIndices;
    case NodeKind::kScan:
    case NodeKind::kSort:
    case NodeKind::kArgsort:
      return operands[0]->type.shape == node.type.shape && node.type.shape[node.index] > 1;
    case NodeKind::kScatter:
      return operands[0]->type == node.type && IsInteger(operands[1]->type.dtype) &&
             operands[2]->type ==
                 SymType{node.type.dtype, {operands[1]->type.elements(), node.type.shape[1]}};
    case NodeKind::kConv:
      return std::ranges::all_of(operands, &Node::exact) && node.type.shape.size() == 4 &&
             operands[0]->type.shape[1] == operands[1]->type.shape[1] * node.index;
    case NodeKind::kPool:
      return IsFloat(operands[0]->type.dtype) && node.type.shape.size() == 4;
  }
  return false;
}

}  // namespace

absl::Status CheckGraph(const Graph& graph) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    Operands operands;
    for (const NodeId operand : node.operands) {
      if (operand >= 0 && operand < id) operands.push_back(&graph.nodes[operand]);
    }
    if (operands.size() != node.operands.size() || !HasValidSizes(node.type.shape) ||
        !(node.exact || IsHalf(node.type.dtype)) || !IsValid(graph, node, operands)) {
      return absl::InternalError(absl::StrCat("node ", id, " of kind ", static_cast<int>(node.kind),
                                              " and type ", node.type.ToString(), " is malformed"));
    }
  }
  for (const Graph::Output& output : graph.outputs) {
    if (!graph.nodes[output.node].exact) {
      return absl::InternalError(absl::StrCat("the output ", output.name, " is not rounded"));
    }
  }
  return absl::OkStatus();
}

}  // namespace halfpipe
