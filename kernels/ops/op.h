// The table of elementwise operations.
//
// A running program holds each element in a lane, of which there are two kinds. Float lanes are
// f32 and carry f16, bf16, f32 and bool (as 0 or 1). Integer lanes are i64 and carry all integers.
//
// To add an operation, give it a row below and a body: a function named after its Id. A formula
// that serves scalars and vectors alike goes in float_bodies-inl.h. A call to a math library goes
// in bodies.h (libm) and in kernels/simd/lanes/vector_bodies-inl.h (SLEEF). If integers are to stay
// integers, add a row of the same name to HP_INTEGER_OPS, its "integer twin", with a body in
// bodies.h. The built-in function, constant folding, the 16-bit tables and each device's kernels
// all follow from these.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"

// The columns. A row that lacks one does not compile.
//
//   Id         names the enumerator Op::kId and the body
//   names      its name in programs and plans; after a space, NumPy's name if that differs
//   signature  a letter for each operand and then for the result: f float, b bool, i integer
//   cost       the time for one element, roughly, in additions
//   traits     see OpTrait
//   real       its definition over the doubles a, b and c
//   integer    its definition over 128-bit integers, or kNone if it gives them a float or a bool
//
// Only definitions.cc expands the last two, and it has the helpers that they call.

// clang-format off

// X(Id, names, signature, cost, traits, real)
// The rounded functions: for a 16-bit input, a table built from `real` gives the correctly rounded
// result.
#define HP_ROUNDED_OPS(X)                                                              \
  X(Exp, "exp", "ff", 6, kPlain, std::exp(a))                                          \
  X(Exp2, "exp2", "ff", 6, kPlain, std::exp2(a))                                       \
  X(Expm1, "expm1", "ff", 30, kPlain, std::expm1(a))                                   \
  X(Log, "log", "ff", 10, kPlain, std::log(a))                                         \
  X(Log2, "log2", "ff", 10, kPlain, std::log2(a))                                      \
  X(Log10, "log10", "ff", 30, kPlain, std::log10(a))                                   \
  X(Log1p, "log1p", "ff", 30, kPlain, std::log1p(a))                                   \
  X(Sqrt, "sqrt", "ff", 3, kPlain, std::sqrt(a))                                       \
  X(Rsqrt, "rsqrt", "ff", 5, kPlain, 1 / std::sqrt(a))                                 \
  X(Sin, "sin", "ff", 30, kPlain, std::sin(a))                                         \
  X(Cos, "cos", "ff", 30, kPlain, std::cos(a))                                         \
  X(Tan, "tan", "ff", 30, kPlain, std::tan(a))                                         \
  X(Asin, "asin arcsin", "ff", 30, kPlain, std::asin(a))                               \
  X(Acos, "acos arccos", "ff", 30, kPlain, std::acos(a))                               \
  X(Atan, "atan arctan", "ff", 30, kPlain, std::atan(a))                               \
  X(Sinh, "sinh", "ff", 30, kPlain, std::sinh(a))                                      \
  X(Cosh, "cosh", "ff", 30, kPlain, std::cosh(a))                                      \
  X(Tanh, "tanh", "ff", 10, kPlain, std::tanh(a))                                      \
  X(Asinh, "asinh arcsinh", "ff", 60, kPlain, std::asinh(a))                           \
  X(Acosh, "acosh arccosh", "ff", 60, kPlain, std::acosh(a))                           \
  X(Atanh, "atanh arctanh", "ff", 60, kPlain, std::atanh(a))                           \
  X(Erf, "erf", "ff", 14, kPlain, std::erf(a))                                         \
  X(Sigmoid, "sigmoid", "ff", 9, kPlain, Logistic(a))                                  \
  X(Silu, "silu", "ff", 10, kGated, Gated(a, Logistic(a)))                             \
  X(Gelu, "gelu", "ff", 12, kGated, Gated(a, std::erfc(-a / std::numbers::sqrt2) / 2)) \
  X(GeluTanh, "gelu_tanh", "ff", 12, kGated,                                           \
    Gated(a, Logistic(kRootOfEightOverPi * (a + 0.044715 * a * a * a))))

// X(Id, names, signature, cost, traits, real, integer)
// The other operations on float lanes.
#define HP_FLOAT_OPS(X)                                                                          \
  X(Negate, "negative", "ff", 1, kNoBuiltin | kKeepsPrecision, -a, -a)                           \
  X(Abs, "abs", "ff", 1, kKeepsBool | kKeepsPrecision, std::abs(a), std::max(a, -a))             \
  X(Sign, "sign", "ff", 2, kKeepsBool | kKeepsPrecision,                                         \
    std::isnan(a) ? a : (a > 0) - (a < 0), (a > 0) - (a < 0))                                    \
  X(Relu, "relu", "ff", 1, kKeepsPrecision, a <= 0 ? 0 : a, a <= 0 ? 0 : a)                      \
  X(Floor, "floor", "ff", 1, kRoundsToWhole, std::floor(a), a)                                   \
  X(Ceil, "ceil", "ff", 1, kRoundsToWhole, std::ceil(a), a)                                      \
  X(Round, "round", "ff", 1, kRoundsToWhole, std::nearbyint(a), a)                               \
  X(Trunc, "trunc", "ff", 1, kRoundsToWhole, std::trunc(a), a)                                   \
  X(IsNan, "isnan", "fb", 1, kPlain, std::isnan(a), kNone)                                       \
  X(IsInf, "isinf", "fb", 1, kPlain, std::isinf(a), kNone)                                       \
  X(IsFinite, "isfinite", "fb", 1, kPlain, std::isfinite(a), kNone)                              \
  X(Add, "add", "fff", 1, kNoBuiltin, a + b, a + b)                                              \
  X(Subtract, "subtract", "fff", 1, kNoBuiltin, a - b, a - b)                                    \
  X(Multiply, "multiply", "fff", 1, kNoBuiltin, a * b, a * b)                                    \
  X(Divide, "divide", "fff", 3, kNoBuiltin | kDivides, a / b, kNone)                             \
  X(FloorDivide, "floor_divide", "fff", 30, kNoBuiltin | kDivides,                               \
    PythonQuotient(a, b), PythonQuotient(a, b))                                                  \
  X(Remainder, "remainder", "fff", 30, kNoBuiltin | kDivides,                                    \
    PythonRemainder(a, b), PythonRemainder(a, b))                                                \
  X(Pow, "pow", "fff", 60, kPlain, std::pow(a, b), kNone)                                        \
  X(Atan2, "atan2 arctan2", "fff", 40, kPlain, std::atan2(a, b), kNone)                          \
  X(Maximum, "maximum", "fff", 1, kKeepsBool | kKeepsPrecision,                                  \
    std::isnan(a) || a > b ? a : b, std::max(a, b))                                              \
  X(Minimum, "minimum", "fff", 1, kKeepsBool | kKeepsPrecision,                                  \
    std::isnan(a) || a < b ? a : b, std::min(a, b))                                              \
  X(Equal, "equal", "ffb", 1, kNoBuiltin, a == b, kNone)                                         \
  X(NotEqual, "not_equal", "ffb", 1, kNoBuiltin, a != b, kNone)                                  \
  X(Less, "less", "ffb", 1, kNoBuiltin, a < b, kNone)                                            \
  X(LessEqual, "less_equal", "ffb", 1, kNoBuiltin, a <= b, kNone)                                \
  X(And, "and", "bbb", 1, kNoBuiltin, a != 0 && b != 0, kNone)                                   \
  X(Or, "or", "bbb", 1, kNoBuiltin, a != 0 || b != 0, kNone)                                     \
  X(Not, "not", "bb", 1, kNoBuiltin, a == 0, kNone)                                              \
  X(Fma, "fma", "ffff", 1, kPlain, std::fma(a, b, c), WrappingFma(a, b, c))                      \
  X(Where, "where", "bfff", 1, kNoBuiltin | kKeepsPrecision, a != 0 ? b : c, a != 0 ? b : c)     \
  X(RoundToF16, "f16", "ff", 1, kNoBuiltin | kRoundsToHalf, static_cast<double>(Half(a)), kNone) \
  X(RoundToBf16, "bf16", "ff", 1, kNoBuiltin | kRoundsToHalf,                                    \
    static_cast<double>(BFloat16(a)), kNone)

// X(Id, names, signature, cost, traits)
// The operations with an integer operand or result. Arithmetic wraps. Conversions to a float round
// once; those to an integer truncate and saturate.
#define HP_INTEGER_OPS(X)                                    \
  X(IntNegate, "negative", "ii", 1, kMayOverflow)            \
  X(IntAbs, "abs", "ii", 1, kMayOverflow)                    \
  X(IntSign, "sign", "ii", 1, kPlain)                        \
  X(IntAdd, "add", "iii", 1, kMayOverflow)                   \
  X(IntSubtract, "subtract", "iii", 1, kMayOverflow)         \
  X(IntMultiply, "multiply", "iii", 2, kMayOverflow)         \
  X(IntFloorDivide, "floor_divide", "iii", 60, kMayOverflow) \
  X(IntRemainder, "remainder", "iii", 60, kPlain)            \
  X(IntMaximum, "maximum", "iii", 1, kPlain)                 \
  X(IntMinimum, "minimum", "iii", 1, kPlain)                 \
  X(IntAnd, "bitwise_and", "iii", 1, kPlain)                 \
  X(IntOr, "bitwise_or", "iii", 1, kPlain)                   \
  X(IntXor, "bitwise_xor", "iii", 1, kPlain)                 \
  X(Uniform, "uniform", "iif", 12, kPlain)                   \
  X(IntEqual, "equal", "iib", 1, kPlain)                     \
  X(IntNotEqual, "not_equal", "iib", 1, kPlain)              \
  X(IntLess, "less", "iib", 1, kPlain)                       \
  X(IntLessEqual, "less_equal", "iib", 1, kPlain)            \
  X(IntCompareToFloat, "compare", "iff", 8, kPlain)          \
  X(IntWhere, "where", "biii", 1, kPlain)                    \
  X(WrapToI32, "i32", "ii", 1, kPlain)                       \
  X(IntToF32, "f32", "if", 2, kPlain)                        \
  X(IntToF16, "f16", "if", 3, kRoundsToHalf)                 \
  X(IntToBf16, "bf16", "if", 3, kRoundsToHalf)               \
  X(FloatToI32, "i32", "fi", 2, kPlain)                      \
  X(FloatToI64, "i64", "fi", 2, kPlain)

// clang-format on

#define HP_OPS(X) HP_ROUNDED_OPS(X) HP_FLOAT_OPS(X) HP_INTEGER_OPS(X)

namespace halfpipe {

enum class Op : uint8_t {
#define HP_OP_ID(Id, ...) k##Id,
  HP_OPS(HP_OP_ID)
#undef HP_OP_ID
};

// Flags that tell the compiler how to treat an operation.
enum class OpTrait : uint16_t {
  kPlain = 0,
  // No built-in function is generated for it: an operator, a cast or `where` reaches it instead.
  kNoBuiltin = 1 << 0,
  // Bool operands give a bool. Otherwise they are first promoted, to i64 or f32.
  kKeepsBool = 1 << 1,
  // If the operands are representable in a 16-bit type, so is the result: it needs no rounding.
  kKeepsPrecision = 1 << 2,
  // It rounds to a whole number, and so returns integers and bools unchanged.
  kRoundsToWhole = 1 << 3 | kKeepsBool | kKeepsPrecision,
  // It rounds to f16 or bf16.
  kRoundsToHalf = 1 << 4,
  // Its second operand is a divisor, so folding it with a zero there is an error.
  kDivides = 1 << 5,
  // It is x times a gate that rises through 1/2 at zero. rounded_table.cc says why that matters.
  kGated = 1 << 6,
  // Operands that fit a narrow integer type may give a result that does not, and must be wrapped.
  kMayOverflow = 1 << 7,
};

constexpr OpTrait operator|(OpTrait a, OpTrait b) {
  return static_cast<OpTrait>(static_cast<uint16_t>(a) | static_cast<uint16_t>(b));
}

enum class Lane : uint8_t { kFloat, kInteger };

constexpr Lane LaneOf(DType dtype) {
  switch (dtype) {
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
      return Lane::kInteger;
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
    case DType::kBool:
      break;
  }
  return Lane::kFloat;
}

// The operation that rounds or wraps a lane to `dtype`, for the number types narrower than a lane.
// Bytes need none, since no arithmetic gives one.
constexpr std::optional<Op> NarrowingOp(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return Op::kRoundToF16;
    case DType::kBf16:
      return Op::kRoundToBf16;
    case DType::kI32:
      return Op::kWrapToI32;
    case DType::kF32:
    case DType::kI64:
    case DType::kBool:
    case DType::kU8:
    case DType::kI8:
      break;
  }
  return std::nullopt;
}

// The value of one lane. The member of the other kind is zero.
struct Scalar {
  float real = 0;
  int64_t integer = 0;
};

struct OpInfo {
  Op op;
  absl::string_view id;
  absl::string_view name;
  // NumPy's name, or empty if that is the same.
  absl::string_view alias;
  absl::string_view signature;
  int cost;
  OpTrait traits;
  // Whether the row has an `integer` definition, so that integer operands give an integer.
  bool keeps_integers;

  constexpr bool has(OpTrait trait) const { return (traits | trait) == traits; }
  constexpr int arity() const { return static_cast<int>(signature.size()) - 1; }
  // The lane of an operand, or at position arity() that of the result.
  constexpr Lane lane(int position) const {
    return signature[position] == 'i' ? Lane::kInteger : Lane::kFloat;
  }
  constexpr Lane result_lane() const { return lane(arity()); }
  constexpr bool is_predicate() const { return signature[arity()] == 'b'; }
  // Whether an operand or the result has this letter in the signature.
  constexpr bool involves(char letter) const {
    for (int position = 0; position <= arity(); ++position) {
      if (signature[position] == letter) return true;
    }
    return false;
  }
};

inline constexpr std::array kOps = [] {
  using enum OpTrait;
  const auto row = [](Op op, const char* id, const char* names, const char* signature, int cost,
                      OpTrait traits, std::string_view integer = "kNone") {
    size_t length = 0;
    while (names[length] != '\0' && names[length] != ' ') ++length;
    const absl::string_view name(names, length);
    const absl::string_view alias = names[length] == ' ' ? names + length + 1 : "";
    return OpInfo{op, id, name, alias, signature, cost, traits, integer != "kNone"};
  };
#define HP_ROUNDED_ROW(Id, names, signature, cost, traits, real) \
  row(Op::k##Id, #Id, names, signature, cost, traits),
#define HP_FLOAT_ROW(Id, names, signature, cost, traits, real, integer) \
  row(Op::k##Id, #Id, names, signature, cost, traits, #integer),
#define HP_INTEGER_ROW(Id, names, signature, cost, traits) \
  row(Op::k##Id, #Id, names, signature, cost, traits),
  return std::array{HP_ROUNDED_OPS(HP_ROUNDED_ROW) HP_FLOAT_OPS(HP_FLOAT_ROW)
                        HP_INTEGER_OPS(HP_INTEGER_ROW)};
#undef HP_ROUNDED_ROW
#undef HP_FLOAT_ROW
#undef HP_INTEGER_ROW
}();

constexpr const OpInfo& InfoOf(Op op) { return kOps[static_cast<size_t>(op)]; }

// The rounded functions are the first values of Op.
#define HP_OP_ID(Id, ...) Op::k##Id,
inline constexpr size_t kRoundedFunctionCount = std::array{HP_ROUNDED_OPS(HP_OP_ID)}.size();
#undef HP_OP_ID
constexpr bool IsRoundedFunction(Op op) { return static_cast<size_t>(op) < kRoundedFunctionCount; }

// The operation of the same name that has integers in place of floats, if there is one.
constexpr std::optional<Op> IntegerTwin(Op op) {
  for (const OpInfo& other : kOps) {
    if (other.name == InfoOf(op).name && other.involves('i') && !other.involves('f'))
      return other.op;
  }
  return std::nullopt;
}

}  // namespace halfpipe
