// The table of lane operations.
//
// A running program has two kinds of lane. Float lanes are f32 and carry f16, bf16, f32 and bool
// (as 0 or 1). Integer lanes are i64 and carry i32 and i64.
#pragma once

#include <array>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"

// X(Id, name, signature, cost). The signature has a letter for each operand and then for the
// result: f for a float, b for a bool, i for an integer. The cost is in additions, roughly.

// Correctly rounded for 16-bit inputs, through a table.
#define HP_ROUNDED_OPS(X)        \
  X(Exp, "exp", "ff", 6)         \
  X(Exp2, "exp2", "ff", 6)       \
  X(Expm1, "expm1", "ff", 30)    \
  X(Log, "log", "ff", 10)        \
  X(Log2, "log2", "ff", 10)      \
  X(Log1p, "log1p", "ff", 30)    \
  X(Sqrt, "sqrt", "ff", 3)       \
  X(Rsqrt, "rsqrt", "ff", 5)     \
  X(Sin, "sin", "ff", 30)        \
  X(Cos, "cos", "ff", 30)        \
  X(Tan, "tan", "ff", 30)        \
  X(Asin, "asin", "ff", 30)      \
  X(Acos, "acos", "ff", 30)      \
  X(Atan, "atan", "ff", 30)      \
  X(Sinh, "sinh", "ff", 30)      \
  X(Cosh, "cosh", "ff", 30)      \
  X(Tanh, "tanh", "ff", 10)      \
  X(Asinh, "asinh", "ff", 60)    \
  X(Acosh, "acosh", "ff", 60)    \
  X(Atanh, "atanh", "ff", 60)    \
  X(Erf, "erf", "ff", 14)        \
  X(Sigmoid, "sigmoid", "ff", 9) \
  X(Silu, "silu", "ff", 10)      \
  X(Gelu, "gelu", "ff", 12)      \
  X(GeluTanh, "gelu_tanh", "ff", 12)

#define HP_FLOAT_OPS(X)                     \
  X(Negate, "negative", "ff", 1)            \
  X(Abs, "abs", "ff", 1)                    \
  X(Relu, "relu", "ff", 1)                  \
  X(Floor, "floor", "ff", 1)                \
  X(Ceil, "ceil", "ff", 1)                  \
  X(Round, "round", "ff", 1)                \
  X(Trunc, "trunc", "ff", 1)                \
  X(IsNan, "isnan", "fb", 1)                \
  X(IsInf, "isinf", "fb", 1)                \
  X(IsFinite, "isfinite", "fb", 1)          \
  X(Add, "add", "fff", 1)                   \
  X(Subtract, "subtract", "fff", 1)         \
  X(Multiply, "multiply", "fff", 1)         \
  X(Divide, "divide", "fff", 3)             \
  X(FloorDivide, "floor_divide", "fff", 30) \
  X(Remainder, "remainder", "fff", 30)      \
  X(Pow, "pow", "fff", 60)                  \
  X(Atan2, "atan2", "fff", 40)              \
  X(Maximum, "maximum", "fff", 1)           \
  X(Minimum, "minimum", "fff", 1)           \
  X(Equal, "equal", "ffb", 1)               \
  X(NotEqual, "not_equal", "ffb", 1)        \
  X(Less, "less", "ffb", 1)                 \
  X(LessEqual, "less_equal", "ffb", 1)      \
  X(And, "and", "bbb", 1)                   \
  X(Or, "or", "bbb", 1)                     \
  X(Not, "not", "bb", 1)                    \
  X(Fma, "fma", "ffff", 1)                  \
  X(Where, "where", "bfff", 1)              \
  X(RoundToF16, "f16", "ff", 1)             \
  X(RoundToBf16, "bf16", "ff", 1)

// Arithmetic wraps. Conversions to a float round once; those to an integer truncate and saturate.
#define HP_INTEGER_OPS(X)                      \
  X(IntNegate, "negative", "ii", 1)            \
  X(IntAbs, "abs", "ii", 1)                    \
  X(IntAdd, "add", "iii", 1)                   \
  X(IntSubtract, "subtract", "iii", 1)         \
  X(IntMultiply, "multiply", "iii", 2)         \
  X(IntFloorDivide, "floor_divide", "iii", 60) \
  X(IntRemainder, "remainder", "iii", 60)      \
  X(IntMaximum, "maximum", "iii", 1)           \
  X(IntMinimum, "minimum", "iii", 1)           \
  X(IntEqual, "equal", "iib", 1)               \
  X(IntNotEqual, "not_equal", "iib", 1)        \
  X(IntLess, "less", "iib", 1)                 \
  X(IntLessEqual, "less_equal", "iib", 1)      \
  X(IntCompareToFloat, "compare", "iff", 8)    \
  X(IntWhere, "where", "biii", 1)              \
  X(WrapToI32, "i32", "ii", 1)                 \
  X(IntToF32, "f32", "if", 2)                  \
  X(IntToF16, "f16", "if", 3)                  \
  X(IntToBf16, "bf16", "if", 3)                \
  X(FloatToI32, "i32", "fi", 2)                \
  X(FloatToI64, "i64", "fi", 2)

#define HP_OPS(X) HP_ROUNDED_OPS(X) HP_FLOAT_OPS(X) HP_INTEGER_OPS(X)

namespace halfpipe {

enum class Op : uint8_t {
#define HP_OP_ID(Id, ...) k##Id,
  HP_OPS(HP_OP_ID)
#undef HP_OP_ID
};

enum class Lane : uint8_t { kFloat, kInteger };

constexpr Lane LaneOf(DType dtype) { return IsInteger(dtype) ? Lane::kInteger : Lane::kFloat; }

// The value of one lane. The member of the other kind is zero.
struct Scalar {
  float real = 0;
  int64_t integer = 0;
};

struct OpInfo {
  Op op;
  absl::string_view id;
  absl::string_view name;
  absl::string_view signature;
  int cost;

  constexpr int arity() const { return static_cast<int>(signature.size()) - 1; }
  // Position arity() is the result.
  constexpr Lane lane(int position) const {
    return signature[position] == 'i' ? Lane::kInteger : Lane::kFloat;
  }
  constexpr Lane result_lane() const { return lane(arity()); }
};

inline constexpr std::array kOps = {
#define HP_OP_INFO(Id, ...) OpInfo{Op::k##Id, #Id, __VA_ARGS__},
    HP_OPS(HP_OP_INFO)
#undef HP_OP_INFO
};

constexpr const OpInfo& InfoOf(Op op) { return kOps[static_cast<size_t>(op)]; }
constexpr bool IsRoundedFunction(Op op) { return op < Op::kNegate; }

}  // namespace halfpipe
