#include "kernels/compiler/functions/operators.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/integers.h"

namespace halfpipe::language {
namespace {

absl::StatusOr<Value> Join(const Sequence& a, const Sequence& b, CompileMeter& meter) {
  auto joined = std::make_shared<Sequence>(a.kind(), meter);
  HP_RETURN_IF_ERROR(joined->Extend(a.items()));
  HP_RETURN_IF_ERROR(joined->Extend(b.items()));
  return Value(std::move(joined));
}

absl::StatusOr<Value> RaiseToPower(GraphBuilder& graph, const Value& a, const Value& b) {
  if (a.is_constant() && b.is_constant()) return FoldPower(a, b);
  const std::array operands = {a, b};
  if (IsFloat(CommonType(graph, operands))) return Elementwise(graph, Op::kPow, operands);
  if (b.is_constant() && !IsWide(b.hint()) && ToDouble(b.Specialize()) >= 0) {
    HP_ASSIGN_OR_RETURN(const Scalar exponent, CastConstant(b.Specialize(), DType::kI64));
    return Value::Of(RaiseIntegers(graph, a.tensor()->node, exponent.integer));
  }
  return Invalid("cannot raise ", Describe(graph, a), " to ", Describe(graph, b),
                 ": an integer power needs a constant exponent from 0 up; ",
                 b.tensor() != nullptr ? "look powers up in a table, as in i64([1, 2, 4])[b]"
                                       : "for a fraction, in f32, write pow(a, b)");
}

// Why two operands cannot be multiplied, and what to write instead. Empty if both are float arrays.
std::string FaultInFactors(const GraphBuilder& graph, const Value& a, const Value& b) {
  const auto is_array = [&](const Value& value) {
    return value.tensor() != nullptr && !graph.shape(value.tensor()->node).empty();
  };
  if (!is_array(a) || !is_array(b))
    return "both must be tensors with at least one axis; scale with a * b";
  const SymType& left = graph.type(a.tensor()->node);
  const SymType& right = graph.type(b.tensor()->node);
  if (IsFloat(left.dtype) && IsFloat(right.dtype)) return "";
  if (IsFloat(left.dtype) || IsFloat(right.dtype)) {
    return absl::StrCat("both must be floats; cast with f32(", IsFloat(left.dtype) ? "b" : "a",
                        "), which is exact up to 2**24");
  }
  // The hint is a sum, not a cast: a float type, or the f32 accumulator, would round large
  // integers.
  absl::string_view sum = "sum(i64(a)[..., None] * b[..., None, :, :], axis=-2)";
  if (left.shape.size() == 1) sum = "sum(i64(a)[:, None] * b, axis=-2)";
  if (right.shape.size() == 1) sum = "sum(i64(a) * b, axis=-1)";
  return absl::StrCat("both must be floats; for integers, write ", sum);
}

SymShape BatchOf(const SymShape& matrices) { return {matrices.begin(), matrices.end() - 2}; }

SymShape WithBatch(SymShape batch, SymInt rows, SymInt columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

absl::StatusOr<Value> Matmul(GraphBuilder& graph, const Value& a, const Value& b) {
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot multiply ", Describe(graph, a), " @ ", Describe(graph, b), ": ", why...);
  };
  if (const std::string fault = FaultInFactors(graph, a, b); !fault.empty()) return refuse(fault);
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
  const auto operand = [&](const Value& value, const SymShape& matrices, const SymShape& batched) {
    return graph.Broadcast(graph.Reshape(graph.Round(value.tensor()->node), matrices), batched);
  };
  const NodeId left_node = operand(a, left, shapes[0]);
  const NodeId right_node = operand(b, right, shapes[1]);
  const NodeId product =
      graph.Product(left_node, right_node, {CommonType(graph, std::array{a, b}), shapes[2]});
  SymShape result = *batch;
  if (!left_vector) result.push_back(rows);
  if (!right_vector) result.push_back(columns);
  return Value::Of(graph.Reshape(product, result));
}

}  // namespace

absl::StatusOr<Value> ApplyUnary(GraphBuilder& graph, Operator op, const Value& x) {
  if (op == Operator::kMinus) return Elementwise(graph, Op::kNegate, {&x, 1});
  if (op == Operator::kInvert) return Elementwise(graph, Op::kNot, {&x, 1});
  HP_DCHECK(op == Operator::kPlus);
  if (const TensorValue* tensor = x.tensor()) return Value::Of(WidenBytes(graph, tensor->node));
  return Elementwise(graph, Op::kMultiply, std::array{x, Value(Constant(int64_t{1}))});
}

absl::StatusOr<Value> ApplyBinary(GraphBuilder& graph, Operator op, const Value& a,
                                  const Value& b) {
  if (op == Operator::kAdd && a.list() != nullptr && b.list() != nullptr) {
    return Join(*a.list(), *b.list(), graph.meter());
  }
  const auto repeats = [](const Value& list, const Value& count) {
    return list.list() != nullptr && count.is_integer();
  };
  if (op == Operator::kMultiply && (repeats(a, b) || repeats(b, a))) {
    return Invalid("'*' does not repeat a list; join lists with '+', as in [0] + [0]");
  }
  HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, a, "the left operand"));
  HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, b, "the right operand"));
  const auto forwards = [&](Op lane_op) { return Elementwise(graph, lane_op, std::array{a, b}); };
  const auto backwards = [&](Op lane_op) { return Elementwise(graph, lane_op, std::array{b, a}); };
  switch (op) {
    case Operator::kAdd:
      return forwards(Op::kAdd);
    case Operator::kSubtract:
      return forwards(Op::kSubtract);
    case Operator::kMultiply:
      return forwards(Op::kMultiply);
    case Operator::kDivide:
      return forwards(Op::kDivide);
    case Operator::kFloorDivide:
      return forwards(Op::kFloorDivide);
    case Operator::kModulo:
      return forwards(Op::kRemainder);
    case Operator::kAnd:
      return forwards(Op::kAnd);
    case Operator::kOr:
      return forwards(Op::kOr);
    case Operator::kEqual:
      return forwards(Op::kEqual);
    case Operator::kNotEqual:
      return forwards(Op::kNotEqual);
    case Operator::kLess:
      return forwards(Op::kLess);
    case Operator::kLessEqual:
      return forwards(Op::kLessEqual);
    case Operator::kGreater:
      return backwards(Op::kLess);
    case Operator::kGreaterEqual:
      return backwards(Op::kLessEqual);
    case Operator::kPower:
      return RaiseToPower(graph, a, b);
    case Operator::kMatmul:
      return Matmul(graph, a, b);
    case Operator::kPlus:
    case Operator::kMinus:
    case Operator::kInvert:
      break;  // These are unary.
  }
  HP_UNREACHABLE();
}

absl::StatusOr<Value> ApplyUpdate(GraphBuilder& graph, Operator op, const Value& a,
                                  const Value& b) {
  if (Sequence* list = a.mutable_list();
      list != nullptr && op == Operator::kAdd && b.list() != nullptr) {
    if (list->is_nested()) {
      return Invalid(
          "'+=' cannot extend a list that is an item of another list or tuple; to leave that one "
          "as it is, write a = a + b");
    }
    HP_RETURN_IF_ERROR(list->Extend(b.list()->items()));
    return a;
  }
  HP_ASSIGN_OR_RETURN(Value result, ApplyBinary(graph, op, a, b));
  if (a.tensor() == nullptr) return result;
  const SymShape& shape = graph.shape(a.tensor()->node);
  if (shape.empty() || shape == graph.shape(result.tensor()->node)) return result;
  return Invalid("updating ", Describe(graph, a), " with ", Describe(graph, b),
                 " would change its shape to ", ToString(graph.shape(result.tensor()->node)),
                 "; if that is meant, write it out, as in a = a + b");
}

}  // namespace halfpipe::language
