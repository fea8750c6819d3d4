#include "kernels/compiler/functions/shapes.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

SymShape WithSize(SymShape shape, size_t axis, SymInt size) {
  shape[axis] = size;
  return shape;
}

absl::StatusOr<Value> Filled(GraphBuilder& graph, const Value& sizes, float value) {
  HP_ASSIGN_OR_RETURN(const SymShape shape, ToIntegers(graph, sizes, "the shape"));
  HP_RETURN_IF_ERROR(CheckShape(shape));
  return Value::Of(graph.Fill({DType::kF32, shape}, {.real = value}));
}

}  // namespace

absl::StatusOr<Value> Reshape(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  HP_ASSIGN_OR_RETURN(const SymShape written, ToIntegers(graph, arguments[1], "the shape"));
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot reshape ", graph.type(x).ToString(), " to ", ToString(written), ": ",
                   why...);
  };
  if (std::ranges::count(written, -1) > 1) return refuse("only one size may be -1");
  SymShape shape = written;
  auto* const open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  if (const absl::Status fits = CheckShape(shape); !fits.ok()) return refuse(fits.message());

  const SymInt elements = graph.type(x).elements();
  const SymInt known = ElementCount(shape);
  if (open == shape.end()) {
    if (known != elements)
      return refuse("it has ", elements.hint(), " elements, not ", known.hint());
  } else {
    if (known == 0) return refuse("-1 could be any size beside a 0");
    if (elements % known != 0)
      return refuse(elements.hint(), " elements are no multiple of ", known.hint());
    *open = elements / known;
  }
  return Value::Of(graph.Reshape(x, shape));
}

absl::StatusOr<Value> Transpose(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  Shape order(graph.shape(x).size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (!arguments[1].is_none()) {
    HP_ASSIGN_OR_RETURN(order, ToAxes(graph, arguments[1], x));
  }
  if (order.size() != graph.shape(x).size()) {
    return Invalid(ToString({order.begin(), order.end()}), " must list every axis of ",
                   graph.type(x).ToString());
  }
  return Value::Of(graph.Permute(x, order));
}

absl::StatusOr<Value> Concat(GraphBuilder& graph, Arguments arguments) {
  const Sequence* list = arguments[0].list();
  if (list == nullptr || list->items().empty()) {
    return WrongKind(graph, arguments[0], "the first argument", "a list of tensors, as in [a, b]");
  }
  if (std::ssize(list->items()) > kMaxOperations) {
    return Invalid("it joins at most ", kMaxOperations, " tensors, not ", list->items().size());
  }
  constexpr int64_t kNanosecondsPerPart = 60;
  const MemoryCharge charge(graph.meter(), std::ssize(list->items()) * kGrowingBytes<NodeId>);
  std::vector<NodeId> parts;
  size_t axis = 0;
  SymInt length = 0;
  for (const Value& item : list->items()) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    if (item.tensor() == nullptr) return WrongKind(graph, item, "each item", "a tensor");
    NodeId& part = parts.emplace_back(item.tensor()->node);
    if (parts.size() == 1 || arguments[1].is_none()) {
      HP_ASSIGN_OR_RETURN(axis, AxisOrFlatten(graph, arguments[1], part));
    }
    const SymShape& first = graph.shape(parts[0]);
    const SymShape& shape = graph.shape(part);
    if (shape.size() != first.size() || WithSize(shape, axis, first[axis]) != first) {
      return Invalid("cannot join ", graph.type(parts[0]).ToString(), " and ",
                     graph.type(part).ToString(), " along axis ", axis,
                     ": all their other axes must match");
    }
    length += shape[axis];
  }
  const SymShape shape = WithSize(graph.shape(parts[0]), axis, length);
  HP_RETURN_IF_ERROR(CheckShape(shape));
  const auto is_like_first = [&](NodeId part) {
    return graph.dtype(part) == graph.dtype(parts[0]);
  };
  const DType dtype = std::ranges::all_of(parts, is_like_first) ? graph.dtype(parts[0])
                                                                : CommonType(graph, list->items());
  for (NodeId& part : parts) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    part = graph.Promote(part, dtype);
  }
  return Value::Of(graph.Concat(parts, axis, shape));
}

absl::StatusOr<Value> TakeAlongAxis(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(NodeId x, ToTensor(graph, arguments[0], "x"));
  HP_ASSIGN_OR_RETURN(const NodeId indices, ToTensor(graph, arguments[1], "indices"));
  HP_ASSIGN_OR_RETURN(const size_t axis, AxisOrFlatten(graph, arguments[2], x));
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot index ", graph.type(x).ToString(), " with ",
                   graph.type(indices).ToString(), " along axis ", axis, ": ", why...);
  };
  if (!IsInteger(graph.dtype(indices))) return refuse("indices must be integers, as in i64(ids)");
  if (graph.shape(indices).size() != graph.shape(x).size()) {
    return refuse("they must have the same number of axes");
  }
  const std::optional<SymShape> shape =
      BroadcastShapes(WithSize(graph.shape(x), axis, 1), graph.shape(indices));
  if (!shape) return refuse("their other axes do not broadcast");
  if (const absl::Status fits = CheckShape(*shape); !fits.ok()) return refuse(fits.message());
  SymLayout layout = DenseLayout(graph.shape(x));
  layout.strides[axis] = 0;
  return Value::Of(graph.Gather(x, axis, graph.Broadcast(indices, *shape), std::move(layout)));
}

absl::StatusOr<Value> Arange(GraphBuilder& graph, Arguments arguments) {
  std::vector<Value> bounds(arguments.begin(), arguments.end());
  if (bounds[1].is_none()) std::swap(bounds[0], bounds[1]);
  if (bounds[1].is_none()) return Invalid("the argument 'stop' is missing");
  if (bounds[0].is_none()) bounds[0] = Value(Constant(int64_t{0}));
  if (bounds[2].is_none()) bounds.pop_back();
  HP_ASSIGN_OR_RETURN(const SymRange range, ToRange(graph, bounds));
  HP_RETURN_IF_ERROR(CheckShape(SymShape{range.size()}));

  NodeId result = graph.Iota(range.size());
  const auto combine = [&](Op op, SymInt operand) {
    const NodeId constant = graph.FillWithBits(graph.type(result), operand);
    result = graph.Apply(op, DType::kI64, {result, constant});
  };
  if (range.step != 1) combine(Op::kIntMultiply, range.step);
  if (range.start.can_vary() || range.start != 0) combine(Op::kIntAdd, range.start);
  return Value::Of(result);
}

absl::StatusOr<Value> Zeros(GraphBuilder& graph, Arguments arguments) {
  return Filled(graph, arguments[0], 0);
}

absl::StatusOr<Value> Ones(GraphBuilder& graph, Arguments arguments) {
  return Filled(graph, arguments[0], 1);
}

}  // namespace halfpipe::language
