#include "client/cli/text/csv_layout.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/text/csv_doubts.h"
#include "client/cli/text/csv_records.h"
#include "client/cli/text/number.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cli {
namespace {

using Cells = std::vector<std::string>;

// One row may be the whole file, and its start tells enough about it.
constexpr int64_t kMostTellingBytes = 1 << 20;
constexpr int64_t kMostTellingCells = 1 << 16;

// Excel's convention: a first line such as `sep=;`.
std::optional<char> DeclaredSeparator(absl::string_view text) {
  absl::ConsumePrefix(&text, "\"");
  if (!absl::StartsWithIgnoreCase(text, "sep=") || text.size() < 6) return std::nullopt;
  if (!absl::ascii_ispunct(text[4]) && text[4] != '\t') return std::nullopt;
  if (absl::StrContains("+-.\"", text[4]) || !absl::StrContains("\"\r\n", text[5])) return {};
  return text[4];
}

std::string WithoutQuotedText(absl::string_view line) {
  std::string rest;
  for (size_t open = 0, close = 0;
       (open = line.find('"')) != line.npos && (close = line.find('"', open + 1)) != line.npos;) {
    absl::StrAppend(&rest, line.substr(0, open), "x");
    line.remove_prefix(close + 1);
  }
  return absl::StrCat(rest, line);
}

// A semicolon or a tab wins over a comma, which is then a decimal comma. But a tab after a comma,
// or at an end of a line that has commas, is padding.
std::optional<char> SeparatorOf(absl::string_view whole_line, char otherwise) {
  const std::string line = WithoutQuotedText(whole_line.substr(0, kMostTellingBytes));
  if (absl::StrContains(line, ';')) return ';';
  if (absl::StrContains(line, ",\t")) return ',';
  const bool has_comma = absl::StrContains(line, ',');
  if (absl::StrContains(has_comma ? absl::StripAsciiWhitespace(line) : absl::string_view(line),
                        '\t'))
    return '\t';
  return has_comma ? std::optional(otherwise) : std::nullopt;
}

// Prefers the first line of numbers to the first line, since a name may hold any character.
char FindSeparator(absl::string_view text, char otherwise) {
  std::optional<char> of_first_line;
  for (const absl::string_view line :
       absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace())) {
    if (!of_first_line) of_first_line = SeparatorOf(line, otherwise).value_or(otherwise);
    const bool has_word =
        line.substr(0, kMostTellingBytes).find_first_not_of("0123456789+-.eE,;\t\" ") != line.npos;
    if (!has_word && std::ranges::any_of(line, absl::ascii_isdigit)) {
      return SeparatorOf(line, otherwise).value_or(*of_first_line);
    }
  }
  return of_first_line.value_or(otherwise);
}

// Collects the first two rows that are not blank.
class FirstRows {
 public:
  struct Row {
    int64_t number = 0;
    int64_t all_cells = 0;
    // Without the empty ones at the end.
    int64_t columns = 0;
    Cells cells;
  };

  // Keeps the text of each row's first `most_cells`.
  FirstRows(int64_t skipped, int64_t most_cells) : skipped_(skipped), most_cells_(most_cells) {}

  bool done() const { return rows_.size() == 2; }
  void Cell(absl::string_view text, bool /*quoted*/) {
    if (++row_.all_cells <= most_cells_) row_.cells.emplace_back(text);
    if (!text.empty()) row_.columns = row_.all_cells;
  }
  void EndRow() {
    Row row = std::exchange(row_, {.number = row_.number + 1});
    row.cells.resize(std::min(row.columns, most_cells_));
    if (row.number > skipped_ && row.columns > 0) rows_.push_back(std::move(row));
  }

  std::vector<Row>& rows() { return rows_; }
  absl::Status UnclosedQuote() const {
    return CellError(row_.number, row_.all_cells + 1, "a quote is never closed");
  }

 private:
  const int64_t skipped_;
  const int64_t most_cells_;
  Row row_{.number = 1};
  std::vector<Row> rows_;
};

// Whether it cannot be a mistyped or decorated number, such as 1O, $5 or "ca. 12". A lone cell has
// no neighbours to confirm that its row holds no numbers, so more is asked of it.
bool IsClearlyName(absl::string_view cell, bool alone) {
  if (IsMissingValue(cell) || absl::StartsWith(cell, "```")) return false;
  // NumPy starts a header with "# ".
  cell = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(cell, "#"));
  const bool has_full_width_digit = absl::StrContains(cell, "\xef\xbc");
  if (!has_full_width_digit && std::ranges::none_of(cell, absl::ascii_isdigit)) {
    return std::ranges::any_of(
        cell, [](char c) { return absl::ascii_isalpha(c) || !absl::ascii_isascii(c); });
  }
  if (alone) return absl::ascii_isalpha(cell[0]) && cell.find_first_of(" .,") == cell.npos;
  // These first bytes of UTF-8 start letters. The others start signs and currency symbols.
  const auto lead = static_cast<uint8_t>(cell[0]);
  return absl::ascii_isalpha(lead) || lead == '_' || (lead >= 0xc3 && lead < 0xef && lead != 0xe2);
}

bool IsValue(const std::string& cell) { return ParseFloat(cell) || ParseBool(cell); }

bool HasName(const Cells& cells) {
  return std::ranges::any_of(cells, [&](const std::string& cell) {
    return !IsValue(cell) && IsClearlyName(cell, cells.size() == 1);
  });
}

bool IsHeader(const Cells& cells) { return HasName(cells) && std::ranges::none_of(cells, IsValue); }

// A name above a number suggests a header, even if the chosen columns start with numbers.
bool HasNameAboveNumber(const Cells& first, const Cells& second) {
  for (size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (HasName({first[i]}) && IsValue(second[i])) return true;
  }
  return false;
}

// The likely reason for a fault in the first row of data.
std::string FindHint(const Cells& first, const Cells& second, bool has_gap,
                     const CsvLayout& layout) {
  const char* const choose =
      "to leave out columns of text, name the others, as in x.csv:a,b or x.csv:2-5";
  if (layout.header.empty()) {
    return HasName(first) ? absl::StrCat("if this row is a header, give --header=yes; ", choose)
                          : "";
  }
  if (has_gap || IsHeader(second) || second.size() > first.size()) {
    return absl::StrCat("row ", layout.first_row, ", ", QuoteCell(first[0]), ", was taken as the ",
                        "header, and only that one row may stand above the numbers");
  }
  return HasName(second) && layout.chosen.empty() ? choose : "";
}

// Fills `layout.chosen`, and returns whether it went by any name.
absl::StatusOr<bool> ChooseColumns(const std::string& list, const Cells& first, CsvLayout& layout) {
  // A name may hold a comma.
  const Cells items = std::ranges::count(first, list) > 0 ? Cells{list} : absl::StrSplit(list, ',');
  bool by_name = false;
  for (const std::string& item : items) {
    const std::pair<std::string, std::string> ends = absl::StrSplit(item, absl::MaxSplits('-', 1));
    int64_t from = 0;
    int64_t to = layout.columns;
    const bool is_open = item.ends_with('-') && ends.second.empty();
    if (absl::SimpleAtoi(ends.first, &from) &&
        (is_open || absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &to))) {
      if (from < 1 || from > to || to > layout.columns) {
        return absl::InvalidArgumentError(absl::StrCat(
            QuoteCell(item), " is not among the columns, which count from 1 to ", layout.columns));
      }
      for (; from <= to; ++from) layout.chosen.push_back(from - 1);
      continue;
    }
    if (const auto count = std::ranges::count(first, item); count != 1) {
      return absl::InvalidArgumentError(
          absl::StrCat(count == 0 ? "no column is" : "several columns are", " named ",
                       QuoteCell(item), " in ", QuoteCell(absl::StrJoin(first, ", "))));
    }
    layout.chosen.push_back(std::ranges::find(first, item) - first.begin());
    by_name = true;
  }
  return by_name;
}

Cells ChosenCells(const Cells& cells, const CsvLayout& layout) {
  if (layout.chosen.empty()) return cells;
  Cells chosen;
  for (const int64_t i : layout.chosen) chosen.push_back(i < std::ssize(cells) ? cells[i] : "");
  return chosen;
}

// pandas and R leave the cell above their index empty. The other labels may be numbers.
bool IsAboveIndex(const Cells& first, const Cells& second) {
  if (first.empty() || !first[0].empty()) return false;
  const bool has_index = !second.empty() && !second[0].empty();
  return IsHeader(first) || (has_index && CountsFromZero(std::span(first).subspan(1)));
}

}  // namespace

absl::StatusOr<CsvLayout> FindCsvLayout(absl::string_view start, const CsvDialect& dialect) {
  const std::optional<char> declared = DeclaredSeparator(start);
  CsvLayout layout{.separator = declared ? *declared : FindSeparator(start, dialect.separator),
                   .skipped_rows = declared ? 1 : 0};
  FirstRows visitor(layout.skipped_rows, dialect.columns ? INT64_MAX : kMostTellingCells);
  const bool closed = VisitRecords(start, layout.separator, visitor);
  std::vector<FirstRows::Row>& rows = visitor.rows();
  if (rows.empty()) return closed ? absl::StatusOr<CsvLayout>(layout) : visitor.UnclosedQuote();

  rows.resize(2);
  layout.first_row = rows[0].number;
  layout.first_row_cells = rows[0].all_cells;
  layout.columns = rows[0].columns;
  std::optional<bool> has_header = dialect.has_header;
  if (dialect.columns) {
    HP_ASSIGN_OR_RETURN(const bool by_name, ChooseColumns(*dialect.columns, rows[0].cells, layout));
    if (by_name && !has_header) has_header = true;
  }
  const Cells first = ChosenCells(rows[0].cells, layout);
  const Cells second = ChosenCells(rows[1].cells, layout);
  if (!has_header && IsAboveIndex(rows[0].cells, rows[1].cells)) {
    if (!dialect.columns) {
      return CellError(layout.first_row, 1,
                       "the cell is empty, as above the index that pandas and R add; to leave that "
                       "column out, write x.csv:2-");
    }
    has_header = true;
  }
  const bool is_header = has_header.value_or(IsHeader(first));
  if (is_header) {
    layout.skipped_rows = layout.first_row;
    layout.header = rows[0].cells;
    layout.notes.push_back(absl::StrCat("skipped the header in row ", layout.first_row, ": ",
                                        QuoteCell(absl::StrJoin(layout.header, ", "))));
  } else if (!has_header && HasNameAboveNumber(rows[0].cells, rows[1].cells)) {
    NoteNumericHeader(layout);
  } else if (!has_header) {
    HP_RETURN_IF_ERROR(CheckNumericHeader(first, second, layout));
  }
  if (!is_header && !dialect.columns && layout.first_row_cells > layout.columns) {
    layout.notes.push_back(absl::StrCat("skipped the empty cells after column ", layout.columns));
  }
  if (!is_header && !dialect.columns && layout.separator == ',' && layout.first_row_cells == 2) {
    HP_RETURN_IF_ERROR(CheckDecimalCommas(start, layout));
  }
  if (layout.separator == ';') CheckThousandsPoints(start, layout);
  layout.hint = FindHint(first, second, /*has_gap=*/rows[1].number > rows[0].number + 1, layout);
  return layout;
}

absl::Status CellError(int64_t row, int64_t column, absl::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat("row ", row, ", column ", column, ": ", cause));
}

}  // namespace halfpipe::cli
