#include "kernels/compiler/functions/matmul.h"

#include <array>
#include <optional>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

SymShape BatchOf(const SymShape& matrices) { return {matrices.begin(), matrices.end() - 2}; }

SymShape WithBatch(SymShape batch, SymInt rows, SymInt columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

// An operand of a product of type `dtype`. Bytes and bools are exact in any float type, and wider
// integers become f32 as they do in `a * b`.
NodeId AsFactor(GraphBuilder& graph, NodeId x, DType dtype) {
  const DType own = graph.dtype(x);
  if (!IsFloat(dtype)) return graph.Promote(x, DType::kI64);
  return IsFloat(own) ? graph.Round(x) : graph.Cast(x, SizeOf(own) == 1 ? dtype : DType::kF32);
}

// No matrix kernel is exact on integers, so this is a fused sum over [batch, M, N, K].
absl::StatusOr<NodeId> IntegerProduct(GraphBuilder& graph, NodeId left, NodeId right,
                                      const SymType& type) {
  const SymInt batch = ElementCount(BatchOf(type.shape));
  const SymInt rows = type.shape.rbegin()[1];
  const SymInt columns = type.shape.back();
  const SymInt depth = graph.shape(left).back();
  if (depth == 0) return graph.Fill(type, {});
  const SymShape terms = {batch, rows, columns, depth};
  HP_RETURN_IF_ERROR(CheckShape(terms));
  left = graph.Reshape(left, {batch, rows, 1, depth});
  right = graph.Permute(graph.Reshape(right, {batch, 1, depth, columns}), {0, 1, 3, 2});
  const NodeId products = graph.Apply(
      Op::kIntMultiply, DType::kI64, {graph.Broadcast(left, terms), graph.Broadcast(right, terms)});
  return graph.Cast(graph.Reduce(Op::kIntAdd, products, 1), type.dtype);
}

}  // namespace

absl::StatusOr<Value> Matmul(GraphBuilder& graph, const Value& a, const Value& b) {
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot multiply ", Describe(graph, a), " @ ", Describe(graph, b), ": ", why...);
  };
  for (const Value* factor : {&a, &b}) {
    if (factor->tensor() != nullptr && !graph.shape(factor->tensor()->node).empty()) continue;
    return refuse("both must be tensors with at least one axis; scale with a * b");
  }
  // A vector is one row on the left and one column on the right.
  SymShape left = graph.shape(a.tensor()->node);
  SymShape right = graph.shape(b.tensor()->node);
  const bool left_vector = left.size() == 1;
  const bool right_vector = right.size() == 1;
  if (left_vector) left.insert(left.begin(), 1);
  if (right_vector) right.push_back(1);
  const SymInt rows = left[left.size() - 2];
  const SymInt depth = left.back();
  const SymInt columns = right.back();
  if (depth != right[right.size() - 2]) {
    const char* transposed = right.size() == 2 ? "; is a .T missing?" : "; is a .mT missing?";
    return refuse("the inner sizes are ", depth.hint(), " and ", right[right.size() - 2].hint(),
                  !right_vector && columns == depth ? transposed : "");
  }
  const std::optional<SymShape> batch = BroadcastShapes(BatchOf(left), BatchOf(right));
  if (!batch) return refuse("their batch axes do not broadcast");

  const std::array shapes = {WithBatch(*batch, rows, depth), WithBatch(*batch, depth, columns),
                             WithBatch(*batch, rows, columns)};
  for (const SymShape& shape : shapes) {
    if (const absl::Status fits = CheckShape(shape); !fits.ok()) return refuse(fits.message());
  }
  const SymType type{CommonType(graph, std::array{a, b}), shapes[2]};
  const auto operand = [&](const Value& value, const SymShape& matrices, const SymShape& batched) {
    const NodeId factor = AsFactor(graph, value.tensor()->node, type.dtype);
    return graph.Broadcast(graph.Reshape(factor, matrices), batched);
  };
  const NodeId left_node = operand(a, left, shapes[0]);
  const NodeId right_node = operand(b, right, shapes[1]);
  const absl::StatusOr<NodeId> product =
      IsFloat(type.dtype) ? absl::StatusOr<NodeId>(graph.Product(left_node, right_node, type))
                          : IntegerProduct(graph, left_node, right_node, type);
  if (!product.ok()) return refuse(product.status().message());
  SymShape result = *batch;
  if (!left_vector) result.push_back(rows);
  if (!right_vector) result.push_back(columns);
  return Value::Of(graph.Reshape(*product, result));
}

}  // namespace halfpipe::language
