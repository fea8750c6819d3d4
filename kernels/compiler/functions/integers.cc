#include "kernels/compiler/functions/integers.h"

#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/ops/evaluate.h"

namespace halfpipe::language {
namespace {

bool IsEquality(Op op) { return op == Op::kEqual || op == Op::kNotEqual; }

bool IsIntegerBesideFloat(const GraphBuilder& graph, const Value& value, const Value& other) {
  if (value.tensor() == nullptr) return false;
  const DType dtype = graph.dtype(value.tensor()->node);
  if (other.is_constant()) return !IsFloat(dtype) && IsFloat(DefaultType(other.hint()));
  return IsInteger(dtype) && IsFloat(graph.dtype(other.tensor()->node));
}

// A SizeFormula: an i64 that can replace the double with these bits in a comparison, without
// changing the answer for any integer. Nothing if the answer is the same for all integers.
std::optional<int64_t> IntegerBound(int64_t bits, int64_t integer_first, int64_t /*c*/,
                                    int comparison) {
  const auto op = static_cast<Op>(comparison);
  const auto real = std::bit_cast<double>(bits);
  // n < 2.5 is n < 3 and 2.5 <= n is 3 <= n. The other two orderings round down.
  const double whole =
      (op == Op::kLess) == (integer_first != 0) ? std::ceil(real) : std::floor(real);
  const bool fits = whole >= -0x1p63 && whole < 0x1p63;
  if (!fits || (IsEquality(op) && whole != real)) return std::nullopt;
  return static_cast<int64_t>(whole);
}

// A SizeFormula.
std::optional<int64_t> CombineBits(int64_t a, int64_t b, int64_t /*c*/, int op) {
  return Evaluate(static_cast<Op>(op), {.integer = a}, {.integer = b}).integer;
}

absl::Status NotOnFloats(absl::string_view operands, bool may_mean_power) {
  return Invalid("'&', '|', '^' and '~' need bools or integers, not ", operands,
                 may_mean_power
                     ? "; for a power, write a ** b"
                     : "; put comparisons in parentheses, or test for nonzero with bool(x)");
}

}  // namespace

bool ComparesIntegerWithFloat(const GraphBuilder& graph, Op op, std::span<const Value> operands) {
  return (IsEquality(op) || op == Op::kLess || op == Op::kLessEqual) &&
         (IsIntegerBesideFloat(graph, operands[0], operands[1]) ||
          IsIntegerBesideFloat(graph, operands[1], operands[0]));
}

absl::StatusOr<NodeId> CompareIntegerWithFloat(GraphBuilder& graph, Op op,
                                               std::span<const Value> operands,
                                               const SymShape& shape) {
  const bool integer_first = IsIntegerBesideFloat(graph, operands[0], operands[1]);
  const NodeId integers = graph.Broadcast(
      graph.Promote(operands[integer_first ? 0 : 1].tensor()->node, DType::kI64), shape);
  const Value& other = operands[integer_first ? 1 : 0];
  const auto compare = [&](Op lane_op, NodeId for_integers, NodeId for_other) {
    std::vector<NodeId> nodes = {for_integers, for_other};
    if (!integer_first) std::swap(nodes[0], nodes[1]);
    return graph.Apply(lane_op, DType::kBool, std::move(nodes));
  };

  if (const TensorValue* tensor = other.tensor()) {
    const NodeId floats = graph.Broadcast(graph.Round(tensor->node), shape);
    const NodeId sign = graph.Apply(Op::kIntCompareToFloat, DType::kF32, {integers, floats});
    return compare(op, sign, graph.Fill({DType::kF32, shape}, {}));
  }
  if (!IsWide(other.hint()) &&
      IntegerBound(other.bits().hint(), integer_first, 0, static_cast<int>(op))) {
    const SymInt bound =
        SymInt::Apply(IntegerBound, other.bits(), integer_first, 0, static_cast<int>(op));
    return compare(IntegerTwin(op).value_or(op), integers,
                   graph.FillWithBits({DType::kI64, shape}, bound));
  }
  std::array constants = {Constant(int64_t{0}), other.Specialize()};
  if (!integer_first) std::swap(constants[0], constants[1]);
  HP_ASSIGN_OR_RETURN(const Constant answer, Fold(op, constants));
  return graph.Fill({DType::kBool, shape}, {.real = static_cast<float>(ToDouble(answer))});
}

absl::StatusOr<Value> Bitwise(GraphBuilder& graph, Op op, const Value& a, const Value& b) {
  const std::array operands = {a, b};
  const DType dtype = CommonType(graph, operands);
  if (IsFloat(dtype)) {
    return NotOnFloats(Describe(graph, a) + " and " + Describe(graph, b), op == Op::kIntXor);
  }
  if (dtype == DType::kBool) {
    const Op logic = op == Op::kIntAnd ? Op::kAnd : op == Op::kIntOr ? Op::kOr : Op::kNotEqual;
    return Elementwise(graph, logic, operands);
  }
  if (a.is_constant() && b.is_constant()) {
    return Value::OfSize(SymInt::Apply(CombineBits, a.bits(), b.bits(), 0, static_cast<int>(op)));
  }
  HP_ASSIGN_OR_RETURN(std::vector<NodeId> nodes, Conformed(graph, operands, dtype));
  return Value::Of(graph.Apply(op, dtype, std::move(nodes)));
}

absl::StatusOr<Value> Invert(GraphBuilder& graph, const Value& x) {
  const DType dtype = CommonType(graph, {&x, 1});
  if (IsFloat(dtype)) return NotOnFloats(Describe(graph, x), /*may_mean_power=*/false);
  if (dtype == DType::kBool) return Elementwise(graph, Op::kNot, {&x, 1});
  return Bitwise(graph, Op::kIntXor, x, Value::OfSize(-1));
}

// Exponentiation by squaring, in i64. Wrapping to i32 once at the end gives the same low bits as
// wrapping at every step.
NodeId RaiseIntegers(GraphBuilder& graph, NodeId base, int64_t exponent) {
  HP_DCHECK(exponent >= 0 && !IsFloat(graph.dtype(base)));
  base = WidenBytes(graph, base);
  const DType dtype = IsInteger(graph.dtype(base)) ? graph.dtype(base) : DType::kI64;
  if (exponent == 0) return graph.Fill({dtype, graph.shape(base)}, {.integer = 1});
  const auto multiply = [&](NodeId a, NodeId b) {
    return graph.Apply(Op::kIntMultiply, DType::kI64, {a, b});
  };
  NodeId square = graph.Promote(base, DType::kI64);
  for (; exponent % 2 == 0; exponent /= 2) square = multiply(square, square);
  NodeId result = square;
  for (exponent /= 2; exponent > 0; exponent /= 2) {
    square = multiply(square, square);
    if (exponent % 2 == 1) result = multiply(result, square);
  }
  return graph.Cast(result, dtype);
}

}  // namespace halfpipe::language
