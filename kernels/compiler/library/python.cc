#include "kernels/compiler/library/python.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "absl/algorithm/container.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/python_values.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

absl::StatusOr<Value> Len(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const SymInt length, LengthOf(graph, arguments[0]));
  return Value::OfSize(length);
}

absl::StatusOr<Value> RangeAsList(GraphBuilder& graph, Arguments arguments) {
  const std::span<const Value> bounds = arguments[0].list()->items();
  if (bounds.empty() || bounds.size() > 3) {
    return Invalid("it takes 1 to 3 arguments, not ", bounds.size());
  }
  HP_ASSIGN_OR_RETURN(const SymRange range, ToRange(graph, bounds));
  const int64_t count = range.size().Specialize();
  if (count > kMaxListItems) {
    return Invalid("a list may hold ", kMaxListItems, " items; for a tensor, write arange(n)");
  }
  auto list = std::make_shared<Sequence>(Sequence::Kind::kList, graph.meter());
  SymInt next = range.start;
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0) next += range.step;
    const Value item = Value::OfSize(next);
    HP_RETURN_IF_ERROR(list->Extend({&item, 1}));
  }
  return Value(std::move(list));
}

absl::StatusOr<Value> Slice(GraphBuilder& graph, Arguments arguments) {
  const std::span<const Value> given = arguments[0].list()->items();
  if (given.empty() || given.size() > 3) {
    return Invalid("it takes 1 to 3 arguments, not ", given.size());
  }
  std::array<Value, 3> parts;
  std::ranges::copy(given, parts.begin() + (given.size() == 1 ? 1 : 0));
  return MakeSequence(Sequence::Kind::kSlice, parts, graph.meter());
}

// int() or float(), which keep a constant a constant.
absl::StatusOr<Value> ToNumber(GraphBuilder& graph, const Value& value, DType dtype) {
  if (value.tensor() != nullptr) {
    return Value(TensorValue{.node = graph.Cast(value.tensor()->node, dtype), .is_cast = true});
  }
  if (!value.is_constant()) return WrongKind(graph, value, "x", "a tensor or a number");
  if (IsFloat(dtype))
    return Elementwise(graph, Op::kMultiply, std::array{value, Value(Constant(1.0))});
  // A cast would saturate, and turn NaN into 0.
  if (IsReal(value.hint())) {
    HP_ASSIGN_OR_RETURN(const Value size, Elementwise(graph, Op::kAbs, {&value, 1}));
    HP_ASSIGN_OR_RETURN(const Value fits,
                        Elementwise(graph, Op::kLess, std::array{size, Value(Constant(0x1p63))}));
    if (fits.bits() == 0) return Invalid(Describe(graph, value), " does not fit i64");
  }
  HP_ASSIGN_OR_RETURN(const SymInt whole, CastToLane(value, dtype));
  return Value::OfSize(whole);
}

absl::StatusOr<Value> KindOfValue(GraphBuilder& /*graph*/, Arguments arguments) {
  const Value& value = arguments[0];
  if (value.is_integer()) return Value(Text{"integer"});
  if (value.is_constant()) return Value(Text{"number"});
  if (value.list() != nullptr) return Value(Text{"list"});
  return Value(Text{value.tensor() != nullptr ? "tensor" : "other"});
}

absl::StatusOr<Value> Axes(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const SymShape written, ToIntegers(graph, arguments[0], "the axis argument"));
  const int64_t rank = arguments[1].integer().Specialize();
  std::vector<Value> axes;
  Shape seen;
  for (const SymInt each : written) {
    const int64_t axis = each.Specialize();
    if (axis < -rank || axis >= rank) {
      return Invalid("axis ", axis, " is out of range for ", Count(rank, "axis", "axes"));
    }
    if (absl::c_linear_search(seen, (axis + rank) % rank)) {
      return Invalid(ToString(written), " repeats axis ", (axis + rank) % rank);
    }
    axes.push_back(Value::OfSize(seen.emplace_back((axis + rank) % rank)));
  }
  return MakeSequence(Sequence::Kind::kTuple, axes, graph.meter());
}

absl::StatusOr<Value> Retype(GraphBuilder& graph, Arguments arguments) {
  const DType like = graph.dtype(arguments[1].tensor()->node);
  return Value::Of(graph.Promote(arguments[0].tensor()->node, IsFloat(like) ? like : DType::kF32));
}

}  // namespace

std::vector<Builtin> PythonBuiltins() {
  const auto items_as = [](Sequence::Kind kind) {
    return [kind](GraphBuilder& graph, Arguments given) { return ItemsOf(graph, given[0], kind); };
  };
  const auto number_of = [](DType dtype) {
    return
        [dtype](GraphBuilder& graph, Arguments given) { return ToNumber(graph, given[0], dtype); };
  };
  return {
      {.name = "len", .parameters = {"x"}, .body = Len, .walks_lists = false},
      {"range", {"*bounds"}, {}, RangeAsList},
      {"slice", {"*bounds"}, {}, Slice},
      {"list", {"items"}, {}, items_as(Sequence::Kind::kList)},
      {"tuple", {"items"}, {}, items_as(Sequence::Kind::kTuple)},
      {"int", {"x"}, {}, number_of(DType::kI64)},
      {"float", {"x"}, {}, number_of(DType::kF32)},
      // "integer", "number", "list", "tensor" or "other".
      {.name = "_kind", .parameters = {"value"}, .body = KindOfValue, .walks_lists = false},
      // One axis or several, checked, as a tuple of distinct axes from 0 up.
      {"_axes", {"axis", "rank"}, {}, Axes},
      // An f32 tensor with the type that a float function of the tensor `like` has. Unlike a cast,
      // it rounds nothing.
      {"_retype", {"x", "like"}, {}, Retype},
  };
}

}  // namespace halfpipe::language
