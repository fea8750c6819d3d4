// One value as text: reading it exactly, and saying why it cannot be read.
#pragma once

#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace halfpipe::cli {

// Whether it is decimal digits after an optional sign, however many.
bool IsIntegerText(absl::string_view text);

// Whether it is a word that stands for a missing value, such as NA, null or #DIV/0!.
bool IsMissingValue(absl::string_view text);

// "true" or "false", in any letter case.
std::optional<bool> ParseBool(absl::string_view text);

// Nothing unless IsIntegerText() and the value fits.
std::optional<int64_t> ParseInteger(absl::string_view text);

// std::from_chars takes no plus sign.
inline absl::string_view WithoutPlus(absl::string_view text) {
  return text.size() > 1 && text[0] == '+' && text[1] != '-' ? text.substr(1) : text;
}

// Whether `value` is halfway between two neighbours in T.
template <typename T>
bool IsTie(double value) {
  // A tie has at most 25 significant bits, which rules out most values at once.
  constexpr uint64_t kLowBits = (uint64_t{1} << 28) - 1;
  const auto bits = std::bit_cast<uint64_t>(value);
  return (bits & kLowBits) == 0 && std::isnormal(value) &&
         static_cast<T>(std::bit_cast<double>(bits - 1)) !=
             static_cast<T>(std::bit_cast<double>(bits + 1));
}

// Of the two doubles around an inexact number, the one whose last bit is set. That one is never a
// tie, a zero or an infinity.
double ParseRoundingToOdd(const std::string& text);

// Reads the decimal number, nan, inf or infinity at `first`, and returns its end, or null.
// Converting `value` to the float type T then gives what rounding the text itself would, since it
// is a tie only if the text is exactly one. It is infinite only if the text says so.
template <typename T>
const char* ScanFloat(const char* first, const char* last, double& value) {
  const auto [end, error] = std::from_chars(first, last, value);
  if (error == std::errc::invalid_argument) return nullptr;
  if (error != std::errc() || IsTie<T>(value)) value = ParseRoundingToOdd({first, end});
  return end;
}

// The same for the whole of `text`, which may have a plus sign.
template <typename T = float>
std::optional<double> ParseFloat(absl::string_view text) {
  text = WithoutPlus(text);
  double value = 0;
  if (text.empty() || ScanFloat<T>(text.begin(), text.end(), value) != text.end()) return {};
  return value;
}

// The cause, for text that ParseFloat() refuses.
std::string WhyNotANumber(absl::string_view text);

// In quotes, clipped if long, and with control characters and invalid UTF-8 escaped.
std::string QuoteCell(absl::string_view text);

}  // namespace halfpipe::cli
