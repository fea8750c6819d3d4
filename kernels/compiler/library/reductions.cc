#include "kernels/compiler/library/reductions.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

// A tensor viewed as rows, with the reduced axes moved last, and helpers for f32 arithmetic on
// those rows. A "per row" value has size 1 along the reduced axes.
class Rows {
 public:
  // `axis` is an integer, a list, or None for all.
  static absl::StatusOr<Rows> Along(GraphBuilder& graph, const Value& value, const Value& axis) {
    HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, value, "x"));
    Shape axes(graph.shape(x).size());
    std::iota(axes.begin(), axes.end(), 0);
    if (!axis.is_none()) {
      HP_ASSIGN_OR_RETURN(axes, ToAxes(graph, axis, x));
    }
    return Rows(graph, WidenBytes(graph, x), std::move(axes));
  }

  const SymType& source_type() const { return graph_->type(source_); }
  // The result type of a float function of the tensor.
  DType float_type() const {
    return IsFloat(source_type().dtype) ? source_type().dtype : DType::kF32;
  }
  SymInt length() const { return length_; }
  NodeId elements() const { return graph_->Permute(source_, order_); }
  NodeId floats() const { return graph_->Promote(elements(), DType::kF32); }

  NodeId Reduce(Op op, NodeId x) const {
    if (length_ == 0) {
      SymType per_row = graph_->type(x);
      std::fill_n(per_row.shape.rbegin(), axes_.size(), 1);
      return graph_->Fill(per_row, {});
    }
    return graph_->Reduce(IsInteger(graph_->dtype(x)) ? IntegerTwin(op).value_or(op) : op, x,
                          axes_.size());
  }
  NodeId DivideByLength(NodeId sum) const {
    const NodeId length = graph_->FillWithBits({DType::kI64, graph_->shape(sum)}, length_);
    return Apply(Op::kDivide, sum, graph_->Promote(length, DType::kF32));
  }
  NodeId Mean(NodeId x) const { return DivideByLength(Reduce(Op::kAdd, x)); }

  NodeId Like(NodeId x, float value) const {
    return graph_->Fill({DType::kF32, graph_->shape(x)}, {.real = value});
  }
  NodeId Apply(Op op, NodeId x) const { return graph_->Apply(op, DType::kF32, {x}); }
  // `b` is broadcast to the shape of `a`, so it may be a per-row value.
  NodeId Apply(Op op, NodeId a, NodeId b) const {
    return graph_->Apply(op, DType::kF32, {a, graph_->Broadcast(b, graph_->shape(a))});
  }
  NodeId Choose(NodeId condition, NodeId a, NodeId b) const {
    return graph_->Apply(Op::kWhere, DType::kF32, {condition, a, b});
  }
  // Multiplies by the reciprocal: one division for each row is much cheaper than one for each
  // element.
  NodeId DivideByRow(NodeId x, NodeId per_row) const {
    return Apply(Op::kMultiply, x, Apply(Op::kDivide, Like(per_row, 1), per_row));
  }

  // Reshapes a per-row value to the shape of the reduction's result.
  absl::StatusOr<Value> Reduced(NodeId per_row, const Value& keepdims) const {
    HP_ASSIGN_OR_RETURN(const bool keeps_axes, ToFlag(*graph_, keepdims, "keepdims"));
    SymShape shape;
    for (int64_t axis = 0; axis < std::ssize(order_); ++axis) {
      if (!absl::c_linear_search(axes_, axis)) {
        shape.push_back(source_type().shape[axis]);
      } else if (keeps_axes) {
        shape.push_back(1);
      }
    }
    return Value::Of(graph_->Reshape(per_row, shape));
  }

  // Moves the last axes back to where the tensor has them.
  Value InOwnOrder(NodeId x) const {
    Shape inverse(order_.size());
    for (int64_t i = 0; i < std::ssize(order_); ++i) inverse[order_[i]] = i;
    return Value::Of(graph_->Permute(x, inverse));
  }
  // The same for an elementwise f32 result, which also gets the tensor's float type.
  Value Restored(NodeId x) const { return InOwnOrder(graph_->Promote(x, float_type())); }

 private:
  Rows(GraphBuilder& graph, NodeId x, Shape axes)
      : graph_(&graph), source_(x), axes_(std::move(axes)) {
    std::ranges::sort(axes_);
    for (int64_t axis = 0; axis < std::ssize(graph.shape(x)); ++axis) {
      if (!absl::c_linear_search(axes_, axis)) order_.push_back(axis);
    }
    order_.insert(order_.end(), axes_.begin(), axes_.end());
    for (const int64_t axis : axes_) length_ *= graph.shape(x)[axis];
  }

  GraphBuilder* graph_;
  NodeId source_;
  Shape axes_;
  Shape order_;
  SymInt length_ = 1;
};

absl::Status NothingToChoose(const Rows& rows) {
  return Invalid("there is no element to choose along an empty axis of ",
                 rows.source_type().ToString());
}

// Whether the arguments ask for all of a flat list of constants. The result is then a constant too,
// as that of Python's own function is, and so may be a size.
bool IsAllOfConstants(Arguments arguments) {
  const Sequence* list = arguments[0].list();
  return list != nullptr && !list->items().empty() && arguments[1].is_none() &&
         std::ranges::all_of(list->items(), &Value::is_constant) && arguments[2].is_constant() &&
         ToDouble(arguments[2].Specialize()) == 0;
}

absl::StatusOr<Value> FoldAll(GraphBuilder& graph, Op op, Value total,
                              std::span<const Value> items) {
  constexpr int64_t kNanosecondsPerItem = 200;
  for (const Value& item : items) {
    HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerItem));
    HP_ASSIGN_OR_RETURN(total, Elementwise(graph, op, std::array{total, item}));
  }
  return total;
}

absl::StatusOr<Value> Extreme(GraphBuilder& graph, Arguments arguments, Op op) {
  if (IsAllOfConstants(arguments)) {
    const std::span<const Value> items = arguments[0].list()->items();
    return FoldAll(graph, op, items[0], items);
  }
  // A number has no axis, so this can only be Python's max(a, b).
  if (arguments[0].is_constant() && arguments[1].is_constant()) {
    const bool has_third =
        arguments[2].is_constant() && DefaultType(arguments[2].hint()) != DType::kBool;
    return FoldAll(graph, op, arguments[0], arguments.subspan(1, has_third ? 2 : 1));
  }
  const absl::StatusOr<Rows> rows = Rows::Along(graph, arguments[0], arguments[1]);
  if (!rows.ok()) {
    if (rows.status().code() != absl::StatusCode::kInvalidArgument) return rows.status();
    return Invalid(rows.status().message(), "; ", InfoOf(op).name, "(a, b) compares two values");
  }
  if (rows->length() == 0) return NothingToChoose(*rows);
  return rows->Reduced(rows->Reduce(op, rows->elements()), arguments[2]);
}

// The sum of each row of integers, rounded to f32 only after they have been added.
NodeId RoundedSumOfIntegers(GraphBuilder& graph, const Rows& rows) {
  const NodeId exact = rows.Reduce(Op::kAdd, graph.Promote(rows.elements(), DType::kI64));
  const NodeId wrapped = graph.Promote(exact, DType::kF32);
  if (rows.source_type().dtype == DType::kI32 && rows.length() <= int64_t{1} << 32) return wrapped;
  // If the i64 sum overflowed, it is off by a multiple of 2^64. An approximate sum in f32 is close
  // enough to tell which multiple.
  const NodeId period = rows.Like(wrapped, 0x1p64F);
  const NodeId missing = rows.Apply(Op::kSubtract, rows.Reduce(Op::kAdd, rows.floats()), wrapped);
  const NodeId wraps = rows.Apply(Op::kRound, rows.Apply(Op::kDivide, missing, period));
  return graph.Apply(Op::kFma, DType::kF32, {wraps, period, wrapped});
}

// Values that rank in the opposite order. Integers take -1 - x, since -x can overflow.
NodeId Reversed(GraphBuilder& graph, NodeId x) {
  const SymType& type = graph.type(x);
  switch (type.dtype) {
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      return graph.Apply(Op::kNegate, type.dtype, {x});
    case DType::kI32:
    case DType::kI64:
      return graph.Apply(Op::kIntSubtract, type.dtype, {graph.Fill(type, {.integer = -1}), x});
    case DType::kU8:
    case DType::kI8:
      return Reversed(graph, WidenBytes(graph, x));
    case DType::kBool:
      return graph.Apply(Op::kNot, type.dtype, {x});
  }
  HP_UNREACHABLE();
}

// The flat position of the largest element, found row by row. A computed `x` can then pass band by
// band, where one long row would be held whole.
NodeId ArgmaxByRows(GraphBuilder& graph, NodeId x) {
  const NodeId columns = graph.TopIndices(x, 1);
  const SymShape rows = {graph.type(columns).elements()};
  const NodeId row = graph.TopIndices(graph.Reshape(graph.TopValues(columns), rows), 1);
  const NodeId column = graph.Gather(graph.Reshape(columns, rows), 0, row, {0, {0}});
  const NodeId width = graph.FillWithBits(graph.type(row), graph.shape(x).back());
  const NodeId start = graph.Apply(Op::kIntMultiply, DType::kI64, {row, width});
  return graph.Apply(Op::kIntAdd, DType::kI64, {start, column});
}

// A norm's input rows, and the epsilon to add to each row's mean square.
struct NormInput {
  NodeId x = 0;
  NodeId epsilon = 0;
};

// Squares of bf16 and f32 values can overflow f32, so rows with a large value are first scaled by
// a power of two, which the norm cancels. No f16 is that large.
NormInput ScaleForSquaring(GraphBuilder& graph, const Rows& rows, float epsilon) {
  constexpr float kLarge = 0x1p46F;
  constexpr float kScale = 0x1p-80F;
  const NodeId x = rows.floats();
  if (rows.source_type().dtype == DType::kF16) {
    SymShape per_row = graph.shape(x);
    per_row.back() = 1;
    return {x, graph.Fill({DType::kF32, per_row}, {.real = epsilon})};
  }
  const NodeId peak = rows.Reduce(Op::kMaximum, rows.Apply(Op::kAbs, x));
  const NodeId large = graph.Apply(Op::kLess, DType::kBool, {rows.Like(peak, kLarge), peak});
  const NodeId scale = rows.Choose(large, rows.Like(peak, kScale), rows.Like(peak, 1));
  // The scaled epsilon must not underflow to zero, since a row of equal values would then give 0 /
  // 0.
  const float scaled_epsilon =
      epsilon > 0 ? std::max(epsilon * kScale * kScale, std::numeric_limits<float>::denorm_min())
                  : 0;
  return {rows.Apply(Op::kMultiply, x, scale),
          rows.Choose(large, rows.Like(peak, scaled_epsilon), rows.Like(peak, epsilon))};
}

absl::StatusOr<Value> Normalize(GraphBuilder& graph, const Value& value, const Value& weight,
                                const Value& eps, bool centre) {
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, value, Value(Constant(int64_t{-1}))));
  if (!eps.is_constant()) return WrongKind(graph, eps, "eps", "a constant");
  auto [x, epsilon] = ScaleForSquaring(graph, rows, static_cast<float>(ToDouble(eps.Specialize())));
  if (centre) {
    // The second pass takes out the rounding error of the first mean, which would otherwise swamp
    // a small variance.
    x = rows.Apply(Op::kSubtract, x, rows.Mean(x));
    x = rows.Apply(Op::kSubtract, x, rows.Mean(x));
  }
  const NodeId mean_square = rows.Mean(rows.Apply(Op::kMultiply, x, x));
  const NodeId root = rows.Apply(Op::kSqrt, rows.Apply(Op::kAdd, mean_square, epsilon));
  return Elementwise(graph, Op::kMultiply,
                     std::array{rows.Restored(rows.DivideByRow(x, root)), weight});
}

}  // namespace

absl::StatusOr<Value> Sum(GraphBuilder& graph, Arguments arguments) {
  if (IsAllOfConstants(arguments)) {
    return FoldAll(graph, Op::kAdd, Value::OfSize(0), arguments[0].list()->items());
  }
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, arguments[0], arguments[1]));
  NodeId x = rows.elements();
  if (!IsFloat(graph.dtype(x))) x = graph.Promote(x, DType::kI64);
  return rows.Reduced(rows.Reduce(Op::kAdd, x), arguments[2]);
}

absl::StatusOr<NodeId> SumLastAxes(GraphBuilder& graph, NodeId x, size_t count) {
  std::vector<Value> axes;
  for (auto axis = -static_cast<int64_t>(count); axis < 0; ++axis)
    axes.push_back(Value::OfSize(axis));
  HP_ASSIGN_OR_RETURN(const Value axis, MakeSequence(Sequence::Kind::kTuple, axes, graph.meter()));
  HP_ASSIGN_OR_RETURN(const Value sums,
                      Sum(graph, std::array{Value::Of(x), axis, Value(Constant(false))}));
  return sums.tensor()->node;
}

absl::StatusOr<Value> Mean(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, arguments[0], arguments[1]));
  const NodeId mean = IsInteger(rows.source_type().dtype)
                          ? rows.DivideByLength(RoundedSumOfIntegers(graph, rows))
                          : rows.Mean(rows.floats());
  return rows.Reduced(graph.Promote(mean, rows.float_type()), arguments[2]);
}

absl::StatusOr<Value> Max(GraphBuilder& graph, Arguments arguments) {
  return Extreme(graph, arguments, Op::kMaximum);
}

absl::StatusOr<Value> Min(GraphBuilder& graph, Arguments arguments) {
  return Extreme(graph, arguments, Op::kMinimum);
}

absl::StatusOr<Value> Argmax(GraphBuilder& graph, Arguments arguments) {
  const Value& axis = arguments[1];
  if (!axis.is_none()) HP_RETURN_IF_ERROR(ToInteger(graph, axis, "the axis").status());
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, arguments[0], axis));
  if (rows.length() == 0) return NothingToChoose(rows);
  const NodeId x = rows.elements();
  if (!axis.is_none()) return rows.Reduced(graph.TopIndices(x, 1), arguments[2]);
  constexpr int64_t kLarge = 1 << 22;
  constexpr int64_t kLongRow = 256;
  const bool by_rows =
      graph.shape(x).size() > 1 && rows.length() >= kLarge && graph.shape(x).back() >= kLongRow;
  return rows.Reduced(
      by_rows ? ArgmaxByRows(graph, x) : graph.TopIndices(graph.Reshape(x, {rows.length()}), 1),
      arguments[2]);
}

absl::StatusOr<Value> Argmin(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  return Argmax(graph, std::array{Value::Of(Reversed(graph, x)), arguments[1], arguments[2]});
}

absl::StatusOr<Value> TopK(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  HP_ASSIGN_OR_RETURN(const SymInt k, ToInteger(graph, arguments[1], "k"));
  const SymType& type = graph.type(x);
  if (type.shape.empty()) return Invalid(type.ToString(), " has no axis to rank");
  HP_ASSIGN_OR_RETURN(const size_t axis, ToAxis(graph, arguments[2], x));
  HP_ASSIGN_OR_RETURN(const bool largest, ToFlag(graph, arguments[3], "largest"));
  if (k < 0 || k > type.shape[axis]) {
    return Invalid("k is ", k.hint(), ", but must be from 0 to ", type.shape[axis].hint(), " for ",
                   type.ToString());
  }
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, Value::Of(x), arguments[2]));
  const auto ranked = [&](NodeId node) { return largest ? node : Reversed(graph, node); };
  const NodeId indices = graph.TopIndices(ranked(rows.elements()), k);
  return MakeSequence(
      Sequence::Kind::kTuple,
      std::array{rows.InOwnOrder(ranked(graph.TopValues(indices))), rows.InOwnOrder(indices)},
      graph.meter());
}

absl::StatusOr<Value> Softmax(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, arguments[0], arguments[1]));
  const NodeId x = rows.floats();
  // The two clamps below affect only a row that is all -inf, which then gives 0 instead of NaN. Any
  // other row's total is at least 1.
  const NodeId peak = rows.Reduce(Op::kMaximum, x);
  const NodeId shift =
      rows.Apply(Op::kMaximum, peak, rows.Like(peak, std::numeric_limits<float>::lowest()));
  const NodeId powers = rows.Apply(Op::kExp, rows.Apply(Op::kSubtract, x, shift));
  const NodeId total = rows.Reduce(Op::kAdd, powers);
  return rows.Restored(
      rows.DivideByRow(powers, rows.Apply(Op::kMaximum, total, rows.Like(total, 0.5F))));
}

absl::StatusOr<Value> LogSoftmax(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const Rows rows, Rows::Along(graph, arguments[0], arguments[1]));
  const NodeId x = rows.floats();
  const NodeId peak = rows.Reduce(Op::kMaximum, x);
  const NodeId finite = graph.Apply(Op::kIsFinite, DType::kBool, {peak});
  const NodeId shifted =
      rows.Apply(Op::kSubtract, x, rows.Choose(finite, peak, rows.Like(peak, 0)));
  const NodeId total = rows.Reduce(Op::kAdd, rows.Apply(Op::kExp, shifted));
  return rows.Restored(rows.Apply(Op::kSubtract, shifted, rows.Apply(Op::kLog, total)));
}

absl::StatusOr<Value> LayerNorm(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const Value scaled,
                      Normalize(graph, arguments[0], arguments[1], arguments[3], /*centre=*/true));
  return Elementwise(graph, Op::kAdd, std::array{scaled, arguments[2]});
}

absl::StatusOr<Value> RmsNorm(GraphBuilder& graph, Arguments arguments) {
  return Normalize(graph, arguments[0], arguments[1], arguments[2], /*centre=*/false);
}

}  // namespace halfpipe::language
