#include "kernels/compiler/syntax/constant.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/ops/definitions.h"
#include "kernels/ops/evaluate.h"

namespace halfpipe::language {
namespace {

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

// Integers of this magnitude or more become floats, which keeps 128-bit arithmetic from
// overflowing.
constexpr double kExactLimit = 0x1p126;

bool IsBool(const Constant& constant) { return std::holds_alternative<bool>(constant); }

// `constant` must not be a double.
absl::int128 ToInt128(const Constant& constant) {
  if (const auto* wide = std::get_if<WideInteger>(&constant)) {
    return absl::MakeInt128(wide->high, wide->low);
  }
  return IsBool(constant) ? int64_t{std::get<bool>(constant)} : std::get<int64_t>(constant);
}

Constant FromInteger(absl::int128 value) {
  if (value >= kLowest && value <= kHighest) return static_cast<int64_t>(value);
  return WideInteger{absl::Int128High64(value), absl::Int128Low64(value)};
}

absl::Status BeyondI64() {
  return Invalid(
      "the integer does not fit i64; if a rounded value will do, write a float such as 1e19");
}

absl::StatusOr<Constant> Narrow(absl::int128 value) {
  const Constant constant = FromInteger(value);
  if (IsWide(constant)) return BeyondI64();
  return constant;
}

// Rounds to odd: the last bit is set if any was lost. Rounding that to a narrower float, or
// comparing it with one, gives what the exact value would.
template <typename Float>
Float RoundToOdd(absl::int128 value) {
  auto magnitude = static_cast<absl::uint128>(value < 0 ? -value : value);
  int exponent = 0;
  for (; magnitude >> std::numeric_limits<Float>::digits != 0; ++exponent) {
    magnitude = magnitude >> 1 | (magnitude & 1);
  }
  return std::ldexp(static_cast<Float>(magnitude), exponent) * (value < 0 ? -1 : 1);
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
    case DType::kU8:
      return {.integer = std::clamp(Saturate<int32_t>(value), 0, 255)};
    case DType::kI8:
      return {.integer = Saturate<int8_t>(value)};
    case DType::kBool:
      break;
  }
  return {.real = value != 0 ? 1.0F : 0.0F};
}

// A long double holds every double with bits to spare, so mixed comparisons are exact.
long double ToLongDouble(const Constant& constant) {
  return IsReal(constant) ? std::get<double>(constant)
                          : RoundToOdd<long double>(ToInt128(constant));
}

// Whether a < b, with no error from rounding an integer to a float.
bool IsExactlyLess(const Constant& a, const Constant& b) {
  if (!IsReal(a) && !IsReal(b)) return ToInt128(a) < ToInt128(b);
  return ToLongDouble(a) < ToLongDouble(b);
}

bool FoldPredicate(Op op, const Constant& first, const Constant& last) {
  const double a = ToDouble(first);
  const double b = ToDouble(last);
  // Rounding to double keeps the order of two numbers, but may make them equal. Small numbers in
  // the true order then stand in for them.
  if (a == b && IsExactlyLess(first, last)) return EvaluateInDouble(op, 1, 2) != 0;
  if (a == b && IsExactlyLess(last, first)) return EvaluateInDouble(op, 2, 1) != 0;
  return EvaluateInDouble(op, a, b) != 0;
}

// The operands as the a, b and c of a definition in op.h.
template <typename T>
std::array<T, 3> ConvertOperands(std::span<const Constant> operands,
                                 T (*convert)(const Constant&)) {
  std::array<T, 3> converted = {};
  for (size_t i = 0; i < std::min(operands.size(), converted.size()); ++i)
    converted[i] = convert(operands[i]);
  return converted;
}

// The exponent is not negative, and the result is below kExactLimit.
absl::int128 IntegerPower(absl::int128 base, absl::int128 exponent) {
  absl::int128 result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    // The last square is not needed, and could overflow.
    if (exponent > 1) base *= base;
  }
  return result;
}

absl::Status CheckDivision(Op op, std::span<const Constant> operands) {
  if (!InfoOf(op).has(OpTrait::kDivides)) return absl::OkStatus();
  if (ToDouble(operands[1]) == 0) return DivisionByZero();
  // A float this large may be an integer power that has lost its low digits, so that its quotient
  // and remainder would be silently wrong.
  const auto is_huge = [](const Constant& constant) {
    return IsReal(constant) && std::isfinite(ToDouble(constant)) &&
           std::abs(ToDouble(constant)) >= kExactLimit;
  };
  if (InfoOf(op).keeps_integers && std::ranges::any_of(operands, is_huge)) {
    return Invalid("'//' and '%' need constants below 2**126, from where integers are not exact");
  }
  return absl::OkStatus();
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
  if (const auto* integer = std::get_if<int64_t>(&constant)) return absl::StrCat(*integer);
  const std::string text = absl::StrCat(ToDouble(constant));
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

double ToDouble(const Constant& constant) {
  return IsReal(constant) ? std::get<double>(constant) : static_cast<double>(ToInt128(constant));
}

DType DefaultType(const Constant& constant) {
  if (IsBool(constant)) return DType::kBool;
  return IsReal(constant) || IsWide(constant) ? DType::kF32 : DType::kI64;
}

absl::StatusOr<Scalar> CastConstant(const Constant& constant, DType dtype) {
  if (IsReal(constant) || dtype == DType::kBool) return CastReal(ToDouble(constant), dtype);
  if (IsWide(constant)) {
    if (IsInteger(dtype)) return BeyondI64();
    return CastReal(RoundToOdd<double>(ToInt128(constant)), dtype);
  }
  const Scalar lane{.integer = static_cast<int64_t>(ToInt128(constant))};
  switch (dtype) {
    case DType::kF16:
      return Evaluate(Op::kIntToF16, lane);
    case DType::kBf16:
      return Evaluate(Op::kIntToBf16, lane);
    case DType::kF32:
      return Evaluate(Op::kIntToF32, lane);
    case DType::kU8:
    case DType::kI8:
    case DType::kI32:
      if (CastReal(ToDouble(constant), dtype).integer == lane.integer) return lane;
      return Invalid(lane.integer, " does not fit ", DTypeName(dtype),
                     "; cast to i64 instead, as in i64(x)");
    case DType::kI64:
      return lane;
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

absl::StatusOr<Constant> Fold(Op op, std::span<const Constant> operands) {
  HP_DCHECK(std::ssize(operands) == InfoOf(op).arity());
  if (InfoOf(op).is_predicate())
    return Constant(FoldPredicate(op, operands.front(), operands.back()));
  HP_RETURN_IF_ERROR(CheckDivision(op, operands));
  const auto reals = ConvertOperands(operands, ToDouble);
  const double real = EvaluateInDouble(op, reals[0], reals[1], reals[2]);
  if (std::ranges::any_of(operands, IsReal)) return Constant(real);
  const bool wide = std::ranges::any_of(operands, IsWide);
  if (wide && std::abs(real) >= kExactLimit) return Constant(real);
  const auto integers = ConvertOperands(operands, ToInt128);
  const std::optional<absl::int128> integer =
      EvaluateInInt128(op, integers[0], integers[1], integers[2]);
  if (!integer) return Constant(real);
  return wide ? FromInteger(*integer) : Narrow(*integer);
}

absl::StatusOr<Constant> Power(const Constant& base, const Constant& exponent) {
  if (ToDouble(base) == 0 && ToDouble(exponent) < 0) return DivisionByZero();
  const double real = std::pow(ToDouble(base), ToDouble(exponent));
  if (IsReal(base) || IsReal(exponent) || ToInt128(exponent) < 0 || std::abs(real) >= kExactLimit) {
    return Constant(real);
  }
  return FromInteger(IntegerPower(ToInt128(base), ToInt128(exponent)));
}

int64_t Range::size() const {
  HP_DCHECK(step != 0);
  if (step > 0 ? start >= stop : start <= stop) return 0;
  const absl::int128 to_last = absl::int128(stop) - start - (step > 0 ? 1 : -1);
  return static_cast<int64_t>(std::min<absl::int128>(to_last / step + 1, kHighest));
}

}  // namespace halfpipe::language
