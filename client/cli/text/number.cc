#include "client/cli/text/number.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/utf8.h"

namespace halfpipe::cli {
namespace {

bool IsNumberWithout(absl::string_view text, std::initializer_list<absl::string_view> marks) {
  std::string rest(text);
  for (const absl::string_view mark : marks) absl::StrReplaceAll({{mark, ""}}, &rest);
  return ParseFloat(rest).has_value();
}

absl::string_view Fault(absl::string_view text) {
  if (IsMissingValue(text)) return "is a missing value; write a number, or nan";
  if (ParseBool(text)) return "is a boolean among numbers";
  if (absl::StartsWith(text, "```")) return "is a Markdown code fence; delete that line";
  if (absl::StartsWith(text, "#")) return "is a comment, which a table cannot have; delete it";
  if (text.find_first_of("\r\n") != absl::string_view::npos) {
    return "runs over the end of the line; a quote may be unmatched";
  }
  if (IsNumberWithout(text, {";", "\t", ",", "."}) && text.find_first_of(";\t") != text.npos) {
    return "holds another separator than the first row's";
  }
  if (absl::StrContains(text, ',') &&
      IsNumberWithout(text, {",", ".", " ", "'", "\u00a0", "\u202f"})) {
    return "has a decimal comma or a thousands separator; write numbers as in 1234.5";
  }
  if (absl::StrContains(text, ' ') && IsNumberWithout(text, {" ", ".", "-", "+", "e"})) {
    return "has a space in it; separate values with commas, and write no thousands separator";
  }
  if (IsNumberWithout(text, {".", "'", "_", "\u2019", "\u00a0", "\u202f"})) {
    return "has a thousands separator; write numbers as in 1234.5";
  }
  if (IsNumberWithout(text, {"\u2212", "\u2013", "(", ")"}) ||
      (absl::EndsWith(text, "-") && ParseFloat(text.substr(0, text.size() - 1)))) {
    return "is not a number; write a negative one with a plain - in front";
  }
  if (IsNumberWithout(text, {"%", "$", "\u20ac", "\u00a3", "\u00a5", " ", ","})) {
    return "has a percent or currency sign; save the cells as plain numbers";
  }
  if (!std::ranges::all_of(text, absl::ascii_isascii)) {
    return "is not a number in ASCII digits";
  }
  return "is not a number";
}

}  // namespace

bool IsIntegerText(absl::string_view text) {
  if (absl::StartsWith(text, "-") || absl::StartsWith(text, "+")) text.remove_prefix(1);
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

bool IsMissingValue(absl::string_view text) {
  constexpr auto kWords = std::to_array<absl::string_view>(
      {"na",        "n/a",     "n.a.",  "<na>",   "null",   "none",   "nil", "missing",
       "undefined", "-",       "--",    "?",      "\u2013", "\u2014", "\\N", "#n/a",
       "#div/0!",   "#value!", "#ref!", "#name?", "#num!",  "#null!"});
  return std::ranges::any_of(kWords, [&](auto word) { return absl::EqualsIgnoreCase(text, word); });
}

std::optional<bool> ParseBool(absl::string_view text) {
  if (absl::EqualsIgnoreCase(text, "true")) return true;
  if (absl::EqualsIgnoreCase(text, "false")) return false;
  return std::nullopt;
}

std::optional<int64_t> ParseInteger(absl::string_view text) {
  text = WithoutPlus(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (end != text.end() || error != std::errc()) return std::nullopt;
  return value;
}

double ParseRoundingToOdd(const std::string& text) {
  // Unlike from_chars, strtod obeys the rounding mode.
  std::fesetround(FE_DOWNWARD);
  const double below = std::strtod(text.c_str(), nullptr);
  std::fesetround(FE_UPWARD);
  const double above = std::strtod(text.c_str(), nullptr);
  std::fesetround(FE_TONEAREST);
  return (std::bit_cast<uint64_t>(below) & 1) != 0 ? below : above;
}

std::string WhyNotANumber(absl::string_view text) {
  return absl::StrCat(QuoteCell(text), " ", Fault(text));
}

std::string QuoteCell(absl::string_view text) {
  constexpr size_t kMostBytes = 60;
  std::string quoted = "'";
  for (absl::string_view rest = ClipUtf8(text, kMostBytes); !rest.empty();) {
    const size_t length = std::max<size_t>(Utf8CharacterLength(rest), 1);
    const absl::string_view character = rest.substr(0, length);
    const bool plain = length > 1 || absl::ascii_isprint(rest[0]);
    quoted += plain ? std::string(character) : absl::CHexEscape(character);
    rest.remove_prefix(length);
  }
  return quoted + (text.size() > kMostBytes ? "...'" : "'");
}

}  // namespace halfpipe::cli
