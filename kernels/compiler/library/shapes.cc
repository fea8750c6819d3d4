#include "kernels/compiler/library/shapes.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/literal.h"
#include "kernels/compiler/functions/python_values.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

constexpr int64_t kNanosecondsPerPart = 60;

SymShape WithSize(SymShape shape, size_t axis, SymInt size) {
  shape[axis] = size;
  return shape;
}

// Each item of a list that is not empty, as a tensor; or the parts of a tensor.
absl::StatusOr<std::vector<NodeId>> PartsToJoin(GraphBuilder& graph, Value items,
                                                MemoryCharge& charge) {
  if (items.tensor() != nullptr) {
    HP_ASSIGN_OR_RETURN(items, ItemsOf(graph, items, Sequence::Kind::kTuple));
  }
  const Sequence* list = items.list();
  if (list == nullptr || list->items().empty()) {
    return WrongKind(graph, items, "the first argument", "a list of tensors, as in [a, b]");
  }
  if (std::ssize(list->items()) > kMaxOperations) {
    return Invalid("it joins at most ", kMaxOperations, " tensors, not ", list->items().size());
  }
  charge.Add(std::ssize(list->items()) * kGrowingBytes<NodeId>);
  std::vector<NodeId> parts;
  for (const Value& item : list->items()) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    HP_ASSIGN_OR_RETURN(parts.emplace_back(), ToTensor(graph, item, "each item"));
  }
  return parts;
}

// The parts match in all but `axis`.
absl::StatusOr<Value> JoinAlong(GraphBuilder& graph, std::vector<NodeId> parts, size_t axis) {
  SymInt length = 0;
  DType dtype = graph.dtype(parts[0]);
  for (const NodeId part : parts) {
    length += graph.shape(part)[axis];
    if (graph.dtype(part) != dtype) dtype = JoinTypes(dtype, graph.dtype(part));
  }
  const SymShape shape = WithSize(graph.shape(parts[0]), axis, length);
  HP_RETURN_IF_ERROR(CheckShape(shape));
  for (NodeId& part : parts) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    part = graph.Promote(part, dtype);
  }
  return Value::Of(graph.Concat(parts, axis, shape));
}

absl::StatusOr<Value> StackLists(GraphBuilder& graph, const Value& value, int levels_left) {
  if (value.list() == nullptr || IsLiteral(value)) return value;
  if (levels_left == 0)
    return Invalid("the lists are nested deeper than the highest rank, ", kMaxRank);
  auto items = std::make_shared<Sequence>(Sequence::Kind::kTuple, graph.meter());
  for (const Value& item : value.list()->items()) {
    HP_ASSIGN_OR_RETURN(const Value stacked, StackLists(graph, item, levels_left - 1));
    HP_RETURN_IF_ERROR(items->Extend({&stacked, 1}));
  }
  return Stack(graph, std::array{Value(std::move(items)), Value::OfSize(0)});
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

absl::StatusOr<Value> BroadcastTo(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "array"));
  HP_ASSIGN_OR_RETURN(const SymShape shape, ToIntegers(graph, arguments[1], "the shape"));
  HP_RETURN_IF_ERROR(CheckShape(shape));
  if (BroadcastShapes(shape, graph.shape(x)) != shape) {
    return Invalid("cannot broadcast ", graph.type(x).ToString(), " to ", ToString(shape));
  }
  return Value::Of(graph.Broadcast(x, shape));
}

absl::StatusOr<Value> Concat(GraphBuilder& graph, Arguments arguments) {
  MemoryCharge charge(graph.meter());
  HP_ASSIGN_OR_RETURN(std::vector<NodeId> parts, PartsToJoin(graph, arguments[0], charge));
  size_t axis = 0;
  for (NodeId& part : parts) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    if (&part == parts.data() || arguments[1].is_none()) {
      HP_ASSIGN_OR_RETURN(axis, AxisOrFlatten(graph, arguments[1], part));
    }
    const SymShape& first = graph.shape(parts[0]);
    const SymShape& shape = graph.shape(part);
    if (shape.size() != first.size() || WithSize(shape, axis, first[axis]) != first) {
      return Invalid("cannot join ", graph.type(parts[0]).ToString(), " and ",
                     graph.type(part).ToString(), " along axis ", axis,
                     ": all their other axes must match");
    }
  }
  return JoinAlong(graph, std::move(parts), axis);
}

absl::StatusOr<Value> Stack(GraphBuilder& graph, Arguments arguments) {
  MemoryCharge charge(graph.meter());
  HP_ASSIGN_OR_RETURN(std::vector<NodeId> parts, PartsToJoin(graph, arguments[0], charge));
  const SymType& first = graph.type(parts[0]);
  HP_ASSIGN_OR_RETURN(const SymInt written, ToInteger(graph, arguments[1], "the axis"));
  const int64_t rank = std::ssize(first.shape) + 1;
  if (written < -rank || written >= rank) {
    return Invalid("axis ", written.hint(), " is out of range for a stack of ", first.ToString(),
                   ", which has ", Count(rank, "axis", "axes"));
  }
  const int64_t axis = (written.Specialize() + rank) % rank;
  SymShape shape = first.shape;
  shape.insert(shape.begin() + axis, 1);
  HP_RETURN_IF_ERROR(CheckShape(shape));
  for (NodeId& part : parts) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerPart));
    if (graph.shape(part) != first.shape) {
      return Invalid("cannot stack ", first.ToString(), " and ", graph.type(part).ToString(),
                     ": their shapes must match");
    }
    part = graph.Reshape(part, shape);
  }
  return JoinAlong(graph, std::move(parts), axis);
}

absl::StatusOr<Value> StackNested(GraphBuilder& graph, const Value& lists) {
  return StackLists(graph, lists, kMaxRank);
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
  HP_ASSIGN_OR_RETURN(const SymRange range, ToRange(graph, arguments));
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

}  // namespace halfpipe::language
