#include "client/cli/text/csv_doubts.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/text/csv_records.h"
#include "client/cli/text/number.h"

namespace halfpipe::cli {
namespace {

// Reads rows for as long as each could be one number with a decimal comma.
struct DecimalCommaFinder {
  bool done() const { return is_two_columns; }

  void Cell(absl::string_view text, bool /*quoted*/) {
    if (++cells == 1) whole = std::string(text);
    if (cells != 2 || text.empty()) return;
    is_two_columns = !IsIntegerText(whole) || !absl::ascii_isdigit(text[0]) ||
                     absl::StrContains(text, '.') || !ParseFloat(text);
    const bool is_long = text.size() > 1 && absl::ascii_isdigit(text[1]);
    if (telling_row == 0 && (whole == "-0" || (is_long && text[0] == '0'))) {
      telling_row = rows + 1;
      example = absl::StrCat(whole, ",", text);
    }
    if (example.empty()) example = absl::StrCat(whole, ",", text);
    // One fraction in ten starts with a zero, so 64 without one happen in 1 of 850 files.
    if (is_long && ++long_fractions == 64 && telling_row == 0) is_two_columns = true;
  }

  void EndRow() {
    ++rows;
    cells = 0;
  }

  int64_t rows = 0;
  int64_t cells = 0;
  std::string whole;
  int64_t long_fractions = 0;
  bool is_two_columns = false;
  // The first row such as 1,05 or -0,5, which is not how two integers are written.
  int64_t telling_row = 0;
  std::string example;
};

// Reads cells for as long as each float could be an integer with a thousands point.
struct ThousandsPointFinder {
  bool done() const { return has_fractions; }

  void Cell(absl::string_view text, bool /*quoted*/) {
    if (!absl::StrContains(text, '.') || !ParseFloat(text)) return;
    const absl::string_view digits = absl::StripPrefix(text, "-");
    const size_t point = digits.find('.');
    has_fractions = point == 0 || point > 3 || digits[0] == '0' || digits.size() != point + 4 ||
                    !IsIntegerText(digits.substr(point + 1));
    if (example.empty()) example = std::string(text);
  }

  void EndRow() {}

  bool has_fractions = false;
  std::string example;
};

}  // namespace

bool CountsFromZero(std::span<const std::string> cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != absl::StrCat(i)) return false;
  }
  return true;
}

absl::Status CheckNumericHeader(std::span<const std::string> first,
                                std::span<const std::string> second, CsvLayout& layout) {
  if (second.empty()) return absl::OkStatus();
  std::vector<int64_t> labels;
  for (const std::string& cell : first) {
    const std::optional<int64_t> label = ParseInteger(cell);
    if (!label || (!labels.empty() && *label <= labels.back())) return absl::OkStatus();
    labels.push_back(*label);
  }
  const bool above_floats = std::ranges::none_of(second, IsIntegerText);
  const bool from_pandas = CountsFromZero(first);
  if (from_pandas && above_floats && labels.size() > 1) {
    return CellError(layout.first_row, 1,
                     "the row counts from 0, as the header that pandas gives unnamed columns does; "
                     "say what it is with --header=yes or --header=no");
  }
  const bool are_years = labels.front() >= 1900 && labels.back() <= 2100;
  if (labels.size() > 1 ? from_pandas || above_floats || are_years : from_pandas && above_floats) {
    NoteNumericHeader(layout);
  }
  return absl::OkStatus();
}

void NoteNumericHeader(CsvLayout& layout) {
  layout.notes.push_back(absl::StrCat("row ", layout.first_row, " was read as data; if its ",
                                      "numbers label the columns, give --header=yes"));
}

absl::Status CheckDecimalCommas(absl::string_view start, CsvLayout& layout) {
  // A number has neither of these inside it.
  if (absl::StrContains(start, ", ") || absl::StrContains(start, "\",")) return absl::OkStatus();
  DecimalCommaFinder finder;
  VisitRecords(start, ',', finder);
  if (finder.is_two_columns || finder.example.empty()) return absl::OkStatus();
  const char* const advice = "write numbers as in 1234.5, or for two columns write x.csv:1,2";
  if (finder.telling_row > 0) {
    return CellError(
        finder.telling_row, 1,
        absl::StrCat(QuoteCell(finder.example),
                     " seems to have a decimal comma or a thousands separator; ", advice));
  }
  layout.notes.push_back(absl::StrCat(QuoteCell(finder.example), " was read as two columns, but ",
                                      "could have a decimal comma; ", advice));
  return absl::OkStatus();
}

void CheckThousandsPoints(absl::string_view start, CsvLayout& layout) {
  ThousandsPointFinder finder;
  VisitRecords(start, ';', finder);
  if (finder.has_fractions || finder.example.empty()) return;
  layout.notes.push_back(absl::StrCat("the point in ", QuoteCell(finder.example), " was read as a ",
                                      "decimal point; if it separates thousands, delete it"));
}

}  // namespace halfpipe::cli
