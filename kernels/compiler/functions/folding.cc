#include "kernels/compiler/functions/folding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::language {
namespace {

enum class NumberKind : uint8_t { kBool, kInteger, kReal, kWide };

NumberKind KindOf(const Constant& constant) {
  if (IsWide(constant)) return NumberKind::kWide;
  if (IsReal(constant)) return NumberKind::kReal;
  return std::holds_alternative<bool>(constant) ? NumberKind::kBool : NumberKind::kInteger;
}

Constant ConstantOf(int64_t bits, NumberKind kind) {
  switch (kind) {
    case NumberKind::kBool:
      return bits != 0;
    case NumberKind::kInteger:
      return bits;
    case NumberKind::kReal:
      return std::bit_cast<double>(bits);
    case NumberKind::kWide:
      break;  // A wide integer is never symbolic.
  }
  HP_UNREACHABLE();
}

// What a SizeFormula needs in order to fold again. It travels as the formula's parameter.
struct Folding {
  Op op = Op::kAdd;
  DType dtype = DType::kF32;
  uint8_t arity = 0;
  uint8_t kinds = 0;  // two bits each, for three operands and the result

  static constexpr int kResult = 3;
  NumberKind kind(int index) const { return static_cast<NumberKind>(kinds >> (2 * index) & 3); }
  void SetKind(int index, NumberKind kind) { kinds |= static_cast<int>(kind) << (2 * index); }
};

using Folder = absl::StatusOr<Constant> (*)(const Folding&, std::span<const Constant> operands);

// It tests the operands, and not `dtype`, for being floats. A wide integer makes `dtype` f32, and
// yet arithmetic on integers alone must stay exact.
Constant AsType(const Constant& constant, DType dtype, bool any_real) {
  if (dtype == DType::kBool) return ToDouble(constant) != 0;
  if (any_real) return ToDouble(constant);
  const bool* truth = std::get_if<bool>(&constant);
  return truth == nullptr ? constant : Constant(int64_t{*truth});
}

absl::StatusOr<Constant> ApplyOp(const Folding& folding, std::span<const Constant> operands) {
  HP_ASSIGN_OR_RETURN(const Constant folded, Fold(folding.op, operands));
  return AsType(folded, folding.dtype, std::ranges::any_of(operands, IsReal));
}

absl::StatusOr<Constant> ApplyPower(const Folding& /*folding*/,
                                    std::span<const Constant> operands) {
  return Power(operands[0], operands[1]);
}

absl::StatusOr<Constant> ApplyCast(const Folding& folding, std::span<const Constant> operands) {
  HP_ASSIGN_OR_RETURN(const Scalar lane, CastConstant(operands[0], folding.dtype));
  return Constant(BitsOf(lane, LaneOf(folding.dtype)));
}

// A SizeFormula. An error, or a result of another kind, would have changed the compile.
template <Folder kFolder>
std::optional<int64_t> FoldAgain(int64_t a, int64_t b, int64_t c, int parameter) {
  const auto folding = std::bit_cast<Folding>(parameter);
  const std::array operands = {ConstantOf(a, folding.kind(0)), ConstantOf(b, folding.kind(1)),
                               ConstantOf(c, folding.kind(2))};
  const absl::StatusOr<Constant> result =
      kFolder(folding, std::span(operands).first(folding.arity));
  if (!result.ok() || KindOf(*result) != folding.kind(Folding::kResult)) return std::nullopt;
  return BitsOfConstant(*result);
}

template <Folder kFolder>
absl::StatusOr<Value> FoldAndTrace(Folding folding, std::span<const Value> operands) {
  std::array<Constant, 3> hints;
  std::ranges::transform(operands, hints.begin(), &Value::hint);
  HP_ASSIGN_OR_RETURN(const Constant result,
                      kFolder(folding, std::span(hints).first(operands.size())));
  if (IsWide(result) || std::ranges::any_of(hints, IsWide)) {
    for (const Value& operand : operands) operand.Specialize();
    return Value(result);
  }
  std::array<SymInt, 3> bits;
  std::ranges::transform(operands, bits.begin(), &Value::bits);
  if (std::ranges::none_of(bits, &SymInt::can_vary)) return Value(result);

  folding.arity = static_cast<uint8_t>(operands.size());
  for (int i = 0; i < folding.arity; ++i) folding.SetKind(i, KindOf(hints[i]));
  folding.SetKind(Folding::kResult, KindOf(result));
  const SymInt traced =
      SymInt::Apply(FoldAgain<kFolder>, bits[0], bits[1], bits[2], std::bit_cast<int>(folding));
  return Value(Number{result, traced.symbol()});
}

}  // namespace

int64_t BitsOfConstant(const Constant& constant) {
  if (const auto* real = std::get_if<double>(&constant)) return std::bit_cast<int64_t>(*real);
  const bool* truth = std::get_if<bool>(&constant);
  return truth == nullptr ? std::get<int64_t>(constant) : int64_t{*truth};
}

absl::StatusOr<Value> FoldAs(DType dtype, Op op, std::span<const Value> operands) {
  return FoldAndTrace<ApplyOp>({op, dtype}, operands);
}

Value ChooseAs(DType dtype, const Value& chosen, std::span<const Value> operands) {
  const bool any_real = std::ranges::any_of(operands, IsReal, &Value::hint);
  const Constant typed = AsType(chosen.hint(), dtype, any_real);
  if (KindOf(typed) == KindOf(chosen.hint())) return chosen;
  chosen.Specialize();
  return Value(typed);
}

absl::StatusOr<Value> FoldPower(const Value& base, const Value& exponent) {
  return FoldAndTrace<ApplyPower>({}, std::array{base, exponent});
}

absl::StatusOr<SymInt> CastToLane(const Value& constant, DType dtype) {
  HP_ASSIGN_OR_RETURN(const Value lane, FoldAndTrace<ApplyCast>({.dtype = dtype}, {&constant, 1}));
  return lane.integer();
}

}  // namespace halfpipe::language
