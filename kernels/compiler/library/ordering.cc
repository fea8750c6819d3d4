#include "kernels/compiler/library/ordering.h"

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"

namespace halfpipe::language {
namespace {

absl::StatusOr<Value> RunningTotals(GraphBuilder& graph, Arguments arguments, Op op) {
  HP_ASSIGN_OR_RETURN(NodeId x, ToTensor(graph, arguments[0], "a"));
  HP_ASSIGN_OR_RETURN(const size_t axis, AxisOrFlatten(graph, arguments[1], x));
  if (IsFloat(graph.dtype(x))) return Value::Of(graph.Scan(op, x, axis));
  return Value::Of(graph.Scan(IntegerTwin(op).value_or(op), graph.Promote(x, DType::kI64), axis));
}

}  // namespace

absl::StatusOr<Value> Cumsum(GraphBuilder& graph, Arguments arguments) {
  return RunningTotals(graph, arguments, Op::kAdd);
}

absl::StatusOr<Value> Cumprod(GraphBuilder& graph, Arguments arguments) {
  return RunningTotals(graph, arguments, Op::kMultiply);
}

absl::StatusOr<Value> Sort(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(NodeId x, ToTensor(graph, arguments[0], "a"));
  HP_ASSIGN_OR_RETURN(const size_t axis, AxisOrFlatten(graph, arguments[1], x));
  return Value::Of(WidenBytes(graph, graph.Sort(x, axis)));
}

absl::StatusOr<Value> Argsort(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(NodeId x, ToTensor(graph, arguments[0], "a"));
  HP_ASSIGN_OR_RETURN(const size_t axis, AxisOrFlatten(graph, arguments[1], x));
  return Value::Of(graph.Argsort(x, axis));
}

absl::StatusOr<Value> IsInKeySet(GraphBuilder& graph, Arguments arguments) {
  return Value::Of(graph.Contains(arguments[0].tensor()->node, arguments[1].tensor()->node));
}

}  // namespace halfpipe::language
