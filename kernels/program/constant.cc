#include "kernels/program/constant.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "halfpipe/half.h"
#include "kernels/ops/evaluate.h"
#include "kernels/program/diagnostics.h"

namespace halfpipe::language {
namespace {

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

bool IsReal(const Constant& constant) { return std::holds_alternative<double>(constant); }
bool IsBool(const Constant& constant) { return std::holds_alternative<bool>(constant); }

// Of a constant that is no float.
int64_t ToInteger(const Constant& constant) {
  return IsBool(constant) ? int64_t{std::get<bool>(constant)} : std::get<int64_t>(constant);
}

absl::StatusOr<Constant> Narrow(absl::int128 value) {
  if (value < kLowest || value > kHighest) {
    return Invalid("the integer does not fit i64; write a float, such as 1e19 or 2.0");
  }
  return Constant(static_cast<int64_t>(value));
}

absl::Status DivisionByZero() { return Invalid("division by zero"); }

int BaseOf(absl::string_view number) {
  if (number.size() < 2 || number[0] != '0') return 10;
  const char letter = absl::ascii_tolower(number[1]);
  if (letter == 'x') return 16;
  if (letter == 'o') return 8;
  return letter == 'b' ? 2 : 10;
}

// An underscore may stand between digits, or between a base's letter and a digit.
bool UnderscoresSeparateDigits(absl::string_view number, int base) {
  const auto is_digit = [&](size_t i) {
    return i < number.size() &&
           (base == 16 ? absl::ascii_isxdigit(number[i]) : absl::ascii_isdigit(number[i]));
  };
  for (size_t i = 1; i < number.size(); ++i) {
    const bool may_follow = is_digit(i - 1) || (base != 10 && i == 2);
    if (number[i] == '_' && !(may_follow && is_digit(i + 1))) return false;
  }
  return true;
}

template <typename T>
T Saturate(double value) {
  constexpr auto kBound = -static_cast<double>(std::numeric_limits<T>::min());
  if (std::isnan(value)) return 0;
  if (value >= kBound) return std::numeric_limits<T>::max();
  return static_cast<T>(std::max(value, -kBound));
}

Scalar CastReal(double value, DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return {.real = static_cast<float>(Half(value))};
    case DType::kBf16:
      return {.real = static_cast<float>(BFloat16(value))};
    case DType::kF32:
      return {.real = static_cast<float>(value)};
    case DType::kI32:
      return {.integer = Saturate<int32_t>(value)};
    case DType::kI64:
      return {.integer = Saturate<int64_t>(value)};
    case DType::kBool:
      break;
  }
  return {.real = value != 0 ? 1.0F : 0.0F};
}

// A long double holds every i64 and every double, so mixed comparisons are exact.
std::optional<bool> FoldPredicate(Op op, std::span<const Constant> operands) {
  const auto widen = [](auto value) { return static_cast<long double>(value); };
  const long double a = std::visit(widen, operands.front());
  const long double b = std::visit(widen, operands.back());
  switch (op) {
    case Op::kEqual:
      return a == b;
    case Op::kNotEqual:
      return a != b;
    case Op::kLess:
      return a < b;
    case Op::kLessEqual:
      return a <= b;
    case Op::kAnd:
      return a != 0 && b != 0;
    case Op::kOr:
      return a != 0 || b != 0;
    case Op::kNot:
      return a == 0;
    case Op::kIsNan:
      return std::isnan(a);
    case Op::kIsInf:
      return std::isinf(a);
    case Op::kIsFinite:
      return std::isfinite(a);
    default:
      return std::nullopt;
  }
}

// Nothing if the result is a float.
std::optional<absl::int128> FoldIntegers(Op op, std::span<const Constant> operands) {
  const absl::int128 a = ToInteger(operands.front());
  const absl::int128 b = ToInteger(operands.back());
  switch (op) {
    case Op::kNegate:
      return -a;
    case Op::kAbs:
      return std::max(a, -a);
    case Op::kRelu:
      return std::max<absl::int128>(a, 0);
    case Op::kFloor:
    case Op::kCeil:
    case Op::kRound:
    case Op::kTrunc:
      return a;
    case Op::kAdd:
      return a + b;
    case Op::kSubtract:
      return a - b;
    case Op::kMultiply:
      return a * b;
    case Op::kMaximum:
      return std::max(a, b);
    case Op::kMinimum:
      return std::min(a, b);
    case Op::kFma:
      return a * ToInteger(operands[1]) + b;
    default:
      return std::nullopt;
  }
}

double FoldReals(Op op, std::span<const Constant> operands) {
  const double a = ToDouble(operands.front());
  const double b = ToDouble(operands.back());
  switch (op) {
    case Op::kNegate:
      return -a;
    case Op::kAbs:
      return std::abs(a);
    case Op::kRelu:
      return a <= 0 ? 0 : a;
    case Op::kFloor:
      return std::floor(a);
    case Op::kCeil:
      return std::ceil(a);
    case Op::kRound:
      return std::nearbyint(a);
    case Op::kTrunc:
      return std::trunc(a);
    case Op::kAdd:
      return a + b;
    case Op::kSubtract:
      return a - b;
    case Op::kMultiply:
      return a * b;
    case Op::kDivide:
      return a / b;
    case Op::kPow:
      return std::pow(a, b);
    case Op::kAtan2:
      return std::atan2(a, b);
    case Op::kMaximum:
      return std::isnan(a) || a > b ? a : b;
    case Op::kMinimum:
      return std::isnan(a) || a < b ? a : b;
    case Op::kFma:
      return std::fma(a, ToDouble(operands[1]), b);
    default:
      return EvaluateInDouble(op, a);
  }
}

// Nothing if it overflows. The exponent is not negative.
std::optional<int64_t> IntegerPower(int64_t base, int64_t exponent) {
  int64_t result = 1;
  while (true) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(result, base, &result)) return std::nullopt;
    exponent /= 2;
    if (exponent == 0) return result;
    if (__builtin_mul_overflow(base, base, &base)) return std::nullopt;
  }
}

}  // namespace

absl::StatusOr<Constant> ParseNumber(absl::string_view text, bool negated) {
  const auto malformed = [&] { return Invalid(Quote(text), " is not a number"); };
  const int base = BaseOf(text);
  if (!UnderscoresSeparateDigits(text, base)) return malformed();
  const std::string digits = absl::StrReplaceAll(text.substr(base == 10 ? 0 : 2), {{"_", ""}});

  if (base == 10 && digits.find_first_of(".eE") != std::string::npos) {
    double value = 0;
    if (!absl::SimpleAtod(digits, &value)) return malformed();
    return Constant(negated ? -value : value);
  }
  uint64_t magnitude = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, magnitude, base);
  if (stop != end || digits.empty()) return malformed();
  if (error != std::errc()) magnitude = std::numeric_limits<uint64_t>::max();
  if (base == 10 && digits[0] == '0' && magnitude != 0) {
    return Invalid("an integer cannot start with 0");
  }
  return Narrow(negated ? -absl::int128(magnitude) : absl::int128(magnitude));
}

std::string ToString(const Constant& constant) {
  if (IsBool(constant)) return std::get<bool>(constant) ? "True" : "False";
  if (!IsReal(constant)) return absl::StrCat(ToInteger(constant));
  const std::string text = absl::StrCat(std::get<double>(constant));
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

double ToDouble(const Constant& constant) {
  return std::visit([](auto value) { return static_cast<double>(value); }, constant);
}

DType DefaultType(const Constant& constant) {
  if (IsBool(constant)) return DType::kBool;
  return IsReal(constant) ? DType::kF32 : DType::kI64;
}

absl::StatusOr<Scalar> CastConstant(const Constant& constant, DType dtype) {
  if (IsReal(constant) || dtype == DType::kBool) return CastReal(ToDouble(constant), dtype);
  const Scalar lane{.integer = ToInteger(constant)};
  if (dtype == DType::kF16) return Evaluate(Op::kIntToF16, lane);
  if (dtype == DType::kBf16) return Evaluate(Op::kIntToBf16, lane);
  if (dtype == DType::kF32) return Evaluate(Op::kIntToF32, lane);
  if (dtype == DType::kI32 && lane.integer != static_cast<int32_t>(lane.integer)) {
    return Invalid(lane.integer, " does not fit i32; cast to i64 instead, as in i64(x)");
  }
  return lane;
}

absl::StatusOr<Constant> Fold(Op op, std::span<const Constant> operands) {
  if (InfoOf(op).signature.back() == 'b') {
    if (const std::optional<bool> truth = FoldPredicate(op, operands)) return Constant(*truth);
  }
  if (std::ranges::none_of(operands, IsReal)) {
    if (const std::optional<absl::int128> value = FoldIntegers(op, operands)) return Narrow(*value);
  }
  if (op == Op::kDivide && ToDouble(operands[1]) == 0) return DivisionByZero();
  return Constant(FoldReals(op, operands));
}

absl::StatusOr<Constant> Power(const Constant& base, const Constant& exponent) {
  if (ToDouble(base) == 0 && ToDouble(exponent) < 0) return DivisionByZero();
  if (!IsReal(base) && !IsReal(exponent) && ToInteger(exponent) >= 0) {
    if (const auto power = IntegerPower(ToInteger(base), ToInteger(exponent))) {
      return Constant(*power);
    }
  }
  return Constant(std::pow(ToDouble(base), ToDouble(exponent)));
}

absl::StatusOr<Constant> FloorDivide(int64_t a, int64_t b) {
  if (b == 0) return DivisionByZero();
  const absl::int128 quotient = absl::int128(a) / b;
  const bool rounded_up = quotient * b != a && (a < 0) != (b < 0);
  return Narrow(rounded_up ? quotient - 1 : quotient);
}

absl::StatusOr<Constant> Modulo(int64_t a, int64_t b) {
  if (b == 0) return DivisionByZero();
  const absl::int128 remainder = absl::int128(a) % b;
  return Narrow(remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder);
}

int64_t Range::size() const {
  if (step > 0 ? start >= stop : start <= stop) return 0;
  const absl::int128 to_last = absl::int128(stop) - start - (step > 0 ? 1 : -1);
  return static_cast<int64_t>(std::min<absl::int128>(to_last / step + 1, kHighest));
}

}  // namespace halfpipe::language
