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
#include "kernels/compiler/functions/literal.h"
#include "kernels/compiler/functions/matmul.h"
#include "kernels/compiler/functions/python_values.h"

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

absl::StatusOr<Value> Repeat(const Sequence& list, const Value& count, CompileMeter& meter) {
  auto repeated = std::make_shared<Sequence>(list.kind(), meter);
  // Extend() refuses a list that grows too long, so only an empty one could make this loop long.
  for (int64_t left = list.items().empty() ? 0 : count.integer().Specialize(); left > 0; --left) {
    HP_RETURN_IF_ERROR(repeated->Extend(list.items()));
  }
  return Value(std::move(repeated));
}

absl::StatusOr<Value> AsValue(const absl::StatusOr<bool>& truth, bool negated) {
  if (!truth.ok()) return truth.status();
  return Value(Constant(*truth != negated));
}

// The operators that work while compiling, on lists, strings, types and None. Nothing if this is
// arithmetic.
std::optional<absl::StatusOr<Value>> ApplyToPythonValues(GraphBuilder& graph, Operator op,
                                                         const Value& a, const Value& b) {
  using enum Operator;
  if (op == kIs || op == kIsNot) return AsValue(AreSame(graph, a, b), op == kIsNot);
  if (op == kIn || op == kNotIn) return AsValue(Contains(graph, b, a), op == kNotIn);
  if (a.tensor() != nullptr || b.tensor() != nullptr || (a.is_constant() && b.is_constant())) {
    return std::nullopt;
  }
  if (op == kEqual || op == kNotEqual) return AsValue(AreEqual(graph, a, b), op == kNotEqual);
  if (op == kAdd && a.list() != nullptr && b.list() != nullptr) {
    return Join(*a.list(), *b.list(), graph.meter());
  }
  if (op != kMultiply) return std::nullopt;
  if (a.list() != nullptr && b.is_integer()) return Repeat(*a.list(), b, graph.meter());
  if (b.list() != nullptr && a.is_integer()) return Repeat(*b.list(), a, graph.meter());
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Value> ApplyUnary(GraphBuilder& graph, Operator op, const Value& x) {
  if (op == Operator::kNot) return AsValue(IsTrue(graph, x), /*negated=*/true);
  HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, x, "an operand"));
  if (op == Operator::kMinus) return Elementwise(graph, Op::kNegate, {&x, 1});
  if (op == Operator::kInvert) return Invert(graph, x);
  HP_DCHECK(op == Operator::kPlus);
  if (const TensorValue* tensor = x.tensor()) return Value::Of(WidenBytes(graph, tensor->node));
  return Elementwise(graph, Op::kMultiply, std::array{x, Value(Constant(int64_t{1}))});
}

absl::StatusOr<Value> ApplyBinary(GraphBuilder& graph, Operator op, const Value& a,
                                  const Value& b) {
  if (auto result = ApplyToPythonValues(graph, op, a, b)) return *std::move(result);
  if ((a.tensor() != nullptr && IsLiteral(b)) || (b.tensor() != nullptr && IsLiteral(a))) {
    HP_ASSIGN_OR_RETURN(const std::vector<Value> tensors, ListsToTensors(graph, std::array{a, b}));
    return ApplyBinary(graph, op, tensors[0], tensors[1]);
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
      return Bitwise(graph, Op::kIntAnd, a, b);
    case Operator::kOr:
      return Bitwise(graph, Op::kIntOr, a, b);
    case Operator::kXor:
      return Bitwise(graph, Op::kIntXor, a, b);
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
    case Operator::kNot:
    case Operator::kIs:
    case Operator::kIsNot:
    case Operator::kIn:
    case Operator::kNotIn:
      break;  // These are unary, or were applied above.
  }
  HP_UNREACHABLE();
}

absl::Status ExtendList(Sequence& list, const Sequence& more) {
  if (!list.is_nested()) return list.Extend(more.items());
  return Invalid(
      "cannot extend a list that is an item of another list or tuple; to leave that one as it is, "
      "write a = a + b");
}

absl::StatusOr<Value> ApplyUpdate(GraphBuilder& graph, Operator op, const Value& a,
                                  const Value& b) {
  if (a.mutable_list() != nullptr && op == Operator::kAdd && b.list() != nullptr) {
    HP_RETURN_IF_ERROR(ExtendList(*a.mutable_list(), *b.list()));
    return a;
  }
  if (a.mutable_list() != nullptr) {
    return Invalid(
        "a list is updated only by '+=' with another list; write it out, as in a = a * b");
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
