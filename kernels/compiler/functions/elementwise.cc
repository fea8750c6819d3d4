#include "kernels/compiler/functions/elementwise.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/integers.h"
#include "kernels/compiler/functions/literal.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

bool IsPredicate(Op op) { return InfoOf(op).is_predicate(); }

// Of two types that are not both floats, the one of the higher rank wins.
int PromotionRank(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return 0;
    case DType::kU8:
    case DType::kI8:
    case DType::kI32:
      return 1;
    case DType::kI64:
      return 2;
    case DType::kF16:
    case DType::kBf16:
      return 3;
    case DType::kF32:
      return 4;
  }
  HP_UNREACHABLE();
}

std::string DescribeAll(const GraphBuilder& graph, std::span<const Value> operands) {
  return absl::StrJoin(operands, " and ", [&](std::string* text, const Value& operand) {
    *text += Describe(graph, operand);
  });
}

absl::Status CheckOperands(const GraphBuilder& graph, std::span<const Value> operands) {
  for (const Value& operand : operands) {
    HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, operand, "an operand"));
  }
  return absl::OkStatus();
}

absl::StatusOr<SymShape> CommonShape(const GraphBuilder& graph, std::span<const Value> operands) {
  SymShape shape;
  for (const Value& operand : operands) {
    if (operand.is_constant()) continue;
    std::optional<SymShape> wider = BroadcastShapes(shape, graph.shape(operand.tensor()->node));
    if (!wider) return Invalid("cannot broadcast ", DescribeAll(graph, operands));
    shape = *std::move(wider);
  }
  if (const absl::Status fits = CheckShape(shape); !fits.ok()) {
    return Invalid("cannot broadcast ", DescribeAll(graph, operands), ": ", fits.message());
  }
  return shape;
}

// The type that `op` computes in.
absl::StatusOr<DType> WorkingType(const GraphBuilder& graph, Op op,
                                  std::span<const Value> operands) {
  const DType common = CommonType(graph, operands);
  if (op == Op::kNegate && common == DType::kBool) {
    return Invalid("cannot negate ", DescribeAll(graph, operands),
                   "; invert it with ~x, or cast it, as in -i64(x)");
  }
  if (IsFloat(common) || IsPredicate(op)) return common;
  if (!InfoOf(op).keeps_integers) return DType::kF32;
  return common == DType::kBool && !InfoOf(op).has(OpTrait::kKeepsBool) ? DType::kI64 : common;
}

// One operand of Conformed().
absl::StatusOr<NodeId> Conform(GraphBuilder& graph, const Value& operand, const SymType& type,
                               bool rounded) {
  if (operand.is_constant()) {
    const DType lane_type = IsHalf(type.dtype) && !rounded ? DType::kF32 : type.dtype;
    HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(operand, lane_type));
    return graph.FillWithBits(type, lane);
  }
  const NodeId node = rounded ? graph.Round(operand.tensor()->node) : operand.tensor()->node;
  return graph.Broadcast(graph.Promote(node, type.dtype), type.shape);
}

NodeId ApplyToIntegers(GraphBuilder& graph, Op op, std::vector<NodeId> nodes) {
  const SymType& type = graph.type(nodes[0]);
  if (const std::optional<Op> twin = IntegerTwin(op)) {
    return graph.Apply(*twin, IsPredicate(op) ? DType::kBool : type.dtype, std::move(nodes));
  }
  if (op == Op::kRelu) {
    return graph.Apply(Op::kIntMaximum, type.dtype, {nodes[0], graph.Fill(type, {})});
  }
  if (op == Op::kFma) {
    const NodeId product = graph.Apply(Op::kIntMultiply, type.dtype, {nodes[0], nodes[1]});
    return graph.Apply(Op::kIntAdd, type.dtype, {product, nodes[2]});
  }
  if (InfoOf(op).has(OpTrait::kRoundsToWhole)) return nodes[0];
  // Only isnan, isinf and isfinite are left.
  HP_DCHECK(IsPredicate(op) && nodes.size() == 1);
  return graph.Apply(op, DType::kBool, {graph.Promote(nodes[0], DType::kF32)});
}

// Whether a row gives integers for integer constants exactly if ApplyToIntegers() does for tensors.
constexpr bool AgreesOnIntegers(const OpInfo& info) {
  if (info.involves('i')) return true;
  const bool has_twin = IntegerTwin(info.op).has_value();
  if (info.is_predicate()) return has_twin || info.arity() == 1 || !info.involves('f');
  return info.keeps_integers == (has_twin || info.has(OpTrait::kRoundsToWhole) ||
                                 info.op == Op::kRelu || info.op == Op::kFma);
}
static_assert(std::ranges::all_of(kOps, AgreesOnIntegers),
              "a row of op.h lacks its integer definition or its integer twin");

}  // namespace

DType JoinTypes(DType a, DType b) {
  if (a != b && IsFloat(a) && IsFloat(b)) return DType::kF32;
  const DType wider = PromotionRank(a) > PromotionRank(b) ? a : b;
  return IsByte(wider) ? DType::kI32 : wider;
}

DType CommonType(const GraphBuilder& graph, std::span<const Value> operands) {
  DType tensors = DType::kBool;
  DType constants = DType::kBool;
  bool any_real = false;
  for (const Value& operand : operands) {
    if (operand.is_constant()) {
      constants = JoinTypes(constants, DefaultType(operand.hint()));
      any_real |= IsReal(operand.hint());
    } else {
      tensors = JoinTypes(tensors, graph.dtype(operand.tensor()->node));
    }
  }
  // A constant can turn a bool tensor into a number, or an integer tensor into a float, but never
  // widens a type. A wide integer does not make an integer tensor a float, which would lose digits;
  // CastConstant() reports that it does not fit instead.
  const bool tensors_decide = IsFloat(tensors) || (IsInteger(tensors) && !any_real);
  return tensors_decide ? tensors : constants;
}

NodeId WidenBytes(GraphBuilder& graph, NodeId x) {
  return IsByte(graph.dtype(x)) ? graph.Promote(x, DType::kI32) : x;
}

std::optional<SymShape> BroadcastShapes(const SymShape& a, const SymShape& b) {
  SymShape result = a.size() >= b.size() ? a : b;
  const SymShape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    SymInt& size = result[result.size() - shorter.size() + i];
    if (shorter[i] == size || shorter[i] == 1) continue;
    if (size != 1) return std::nullopt;
    size = shorter[i];
  }
  return result;
}

absl::StatusOr<std::vector<Value>> ListsToTensors(GraphBuilder& graph, Arguments operands) {
  std::vector<Value> converted(operands.begin(), operands.end());
  for (Value& operand : converted) {
    if (!IsLiteral(operand)) continue;
    HP_ASSIGN_OR_RETURN(const NodeId literal, ToTensor(graph, operand, "an operand"));
    operand = Value::Of(literal);
  }
  return converted;
}

absl::StatusOr<std::vector<NodeId>> Conformed(GraphBuilder& graph, Arguments operands, DType dtype,
                                              bool rounded) {
  HP_ASSIGN_OR_RETURN(SymShape shape, CommonShape(graph, operands));
  const SymType type{dtype, std::move(shape)};
  std::vector<NodeId> nodes;
  for (const Value& operand : operands) {
    const absl::StatusOr<NodeId> node = Conform(graph, operand, type, rounded);
    if (!node.ok()) return Invalid(DescribeAll(graph, operands), ": ", node.status().message());
    nodes.push_back(*node);
  }
  return nodes;
}

absl::StatusOr<Value> Elementwise(GraphBuilder& graph, Op op, std::span<const Value> operands) {
  if (std::ranges::any_of(operands, IsLiteral)) {
    HP_ASSIGN_OR_RETURN(const std::vector<Value> tensors, ListsToTensors(graph, operands));
    return Elementwise(graph, op, tensors);
  }
  HP_RETURN_IF_ERROR(CheckOperands(graph, operands));
  HP_ASSIGN_OR_RETURN(const DType dtype, WorkingType(graph, op, operands));
  const DType result_type = IsPredicate(op) ? DType::kBool : dtype;

  if (std::ranges::all_of(operands, &Value::is_constant)) return FoldAs(result_type, op, operands);

  if (ComparesIntegerWithFloat(graph, op, operands)) {
    HP_ASSIGN_OR_RETURN(const SymShape shape, CommonShape(graph, operands));
    HP_ASSIGN_OR_RETURN(const NodeId truth, CompareIntegerWithFloat(graph, op, operands, shape));
    return Value::Of(truth);
  }
  // Integers are compared as i64, so that a constant which does not fit i32 is no error.
  const bool widens = IsInteger(dtype) && IsPredicate(op);
  HP_ASSIGN_OR_RETURN(std::vector<NodeId> nodes,
                      Conformed(graph, operands, widens ? DType::kI64 : dtype,
                                /*rounded=*/IsPredicate(op) && op != Op::kIsNan));
  if (IsInteger(dtype)) return Value::Of(ApplyToIntegers(graph, op, std::move(nodes)));
  return Value::Of(graph.Apply(op, result_type, std::move(nodes)));
}

absl::StatusOr<Value> Where(GraphBuilder& graph, const Value& condition, const Value& if_true,
                            const Value& if_false) {
  HP_ASSIGN_OR_RETURN(const std::vector<Value> operands,
                      ListsToTensors(graph, std::array{condition, if_true, if_false}));
  HP_RETURN_IF_ERROR(CheckOperands(graph, operands));
  const DType dtype = CommonType(graph, std::span(operands).subspan(1));
  if (std::ranges::all_of(operands, &Value::is_constant)) {
    const Value& chosen = ToDouble(condition.Specialize()) != 0 ? if_true : if_false;
    return ChooseAs(dtype, chosen, std::span(operands).subspan(1));
  }

  HP_ASSIGN_OR_RETURN(SymShape shape, CommonShape(graph, operands));
  const SymType type{dtype, std::move(shape)};
  HP_ASSIGN_OR_RETURN(const NodeId truth, Cast(graph, operands[0], DType::kBool));
  std::vector<NodeId> nodes = {graph.Broadcast(truth, type.shape)};
  for (const Value& choice : std::span(operands).subspan(1)) {
    HP_ASSIGN_OR_RETURN(nodes.emplace_back(), Conform(graph, choice, type, /*rounded=*/false));
  }
  const Op op = IsInteger(dtype) ? Op::kIntWhere : Op::kWhere;
  return Value::Of(graph.Apply(op, dtype, std::move(nodes)));
}

absl::StatusOr<NodeId> ToIndices(GraphBuilder& graph, const Value& value, absl::string_view what) {
  const bool is_empty = value.list() != nullptr && value.list()->items().empty();
  return is_empty ? MakeLiteral(graph, value, DType::kI64) : ToTensor(graph, value, what);
}

absl::StatusOr<Value> Clip(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const std::vector<Value> operands, ListsToTensors(graph, arguments));
  std::vector<Value> given = {operands[0]};
  for (const Value& bound : std::span(operands).subspan(1)) {
    if (!bound.is_none()) given.push_back(bound);
  }
  for (const Value& each : given) {
    HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, each, "an operand"));
  }
  // Promotes all three operands together. Promoting them two at a time could give another type.
  DType dtype = CommonType(graph, given);
  if (dtype == DType::kBool) dtype = DType::kI64;
  const bool any_tensor = std::ranges::any_of(given, &Value::tensor);
  Value result = operands[0];
  if (result.tensor() != nullptr) {
    result = Value::Of(graph.Promote(result.tensor()->node, dtype));
  } else if (any_tensor) {
    const DType lane_type = IsHalf(dtype) ? DType::kF32 : dtype;
    HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(result, lane_type));
    result = Value::Of(graph.FillWithBits({dtype, {}}, lane));
  }
  for (const auto& [op, bound] :
       {std::pair(Op::kMaximum, operands[1]), std::pair(Op::kMinimum, operands[2])}) {
    if (bound.is_none()) continue;
    HP_ASSIGN_OR_RETURN(result, Elementwise(graph, op, std::array{result, bound}));
  }
  return result;
}

absl::StatusOr<Value> Uniform(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const SymShape shape, ToIntegers(graph, arguments[0], "the shape"));
  HP_RETURN_IF_ERROR(CheckShape(shape));
  HP_ASSIGN_OR_RETURN(const NodeId seed, ToTensor(graph, arguments[1], "the seed"));
  if (!IsInteger(graph.dtype(seed)) || graph.type(seed).elements() != 1) {
    return WrongKind(graph, arguments[1], "the seed", "one integer");
  }
  const NodeId seeds = graph.Broadcast(graph.Reshape(graph.Promote(seed, DType::kI64), {}), shape);
  const NodeId positions = graph.Reshape(graph.Iota(ElementCount(shape)), shape);
  return Value::Of(graph.Apply(Op::kUniform, DType::kF32, {seeds, positions}));
}

absl::StatusOr<NodeId> Cast(GraphBuilder& graph, const Value& value, DType dtype) {
  if (const TensorValue* tensor = value.tensor()) return graph.Cast(tensor->node, dtype);
  if (value.is_constant()) {
    HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(value, dtype));
    return graph.FillWithBits({dtype, {}}, lane);
  }
  if (value.list() == nullptr) {
    return WrongKind(graph, value, "the operand", "a tensor, a number or a list of numbers");
  }
  return MakeLiteral(graph, value, dtype);
}

}  // namespace halfpipe::language
