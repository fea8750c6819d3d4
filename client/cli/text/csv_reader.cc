#include "client/cli/text/csv_reader.h"

#include <algorithm>
#include <deque>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/text/csv_records.h"
#include "client/cli/text/number.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::cli {
namespace {

bool IsLineEnd(char c) { return c == '\n' || c == '\r'; }

// The position of the last line end that has an even number of quotes before it.
size_t LastUnquotedLineEnd(const std::string& text) {
  bool quoted = std::ranges::count(text, '"') % 2 != 0;
  for (size_t at = text.size(); at-- > 0;) {
    if (text[at] == '"') quoted = !quoted;
    if (!quoted && IsLineEnd(text[at])) return at;
  }
  return std::string::npos;
}

// Whole lines from `offset` on, at least one. Only text may hold a line end inside quotes: in the
// header, which lies in the first block, or with `skips_columns` in a column that is left out.
absl::StatusOr<std::string> ReadLines(const ByteSource& source, int64_t offset, int64_t bytes,
                                      bool skips_columns = false) {
  for (;; bytes *= 2) {
    HP_ASSIGN_OR_RETURN(std::string text, source.ReadText(offset, bytes));
    if (offset + bytes >= source.size()) return text;
    // A carriage return at the very end may be half of a CRLF.
    if (text.ends_with('\r')) text.pop_back();
    const size_t last = skips_columns ? LastUnquotedLineEnd(text) : text.find_last_of("\r\n");
    if (last != std::string::npos) {
      text.resize(last + 1);
      return text;
    }
  }
}

struct CellFault {
  int64_t row = 0;
  int64_t column = 0;
  std::string cause;
};

// The values of some consecutive rows, which it counts from 1.
struct Rows {
  Elements elements;
  int64_t count = 0;
  // Of those that are not blank: how many, and the last.
  int64_t filled = 0;
  int64_t last_filled = 0;
  std::optional<CellFault> fault;
  // A fault only if Elements::beyond_i64() still holds at the end of the file.
  std::optional<CellFault> beyond_i64;
  // The first cell of a column that is left out which may hide rows. It gets a warning.
  std::optional<CellFault> runaway_quote;

  void Append(Rows more) {
    const auto adopt = [&](std::optional<CellFault>& ours, std::optional<CellFault>& theirs) {
      if (ours || !theirs) return;
      theirs->row += count;
      ours = std::move(theirs);
    };
    adopt(fault, more.fault);
    adopt(beyond_i64, more.beyond_i64);
    adopt(runaway_quote, more.runaway_quote);
    if (more.filled > 0) last_filled = count + more.last_filled;
    filled += more.filled;
    count += more.count;
    elements.Append(std::move(more.elements));
  }
};

// A visitor for VisitRecords() that stops at the first fault.
class RowParser {
 public:
  static Rows Parse(absl::string_view text, const CsvLayout& layout, int64_t skipped_rows,
                    Elements elements) {
    RowParser parser(layout, skipped_rows, std::move(elements));
    if (Rows& rows = parser.rows_; skipped_rows <= 0 && layout.chosen.empty()) {
      rows.count = rows.elements.AddPlainRows(text, layout.separator, layout.columns);
      rows.filled = rows.last_filled = rows.count;
    }
    if (!VisitRecords(text, layout.separator, parser)) {
      parser.Fail(parser.cells_ + 1, "a quote is never closed");
    }
    return std::move(parser.rows_);
  }

  bool done() const { return rows_.fault.has_value(); }

  void Cell(absl::string_view text, bool quoted) {
    if (rows_.count < skipped_rows_) return;
    ++cells_;
    if (cells_ <= std::ssize(held_)) Hold(text);
    if (text.empty()) {
      quoted_empty_ = quoted;
    } else if (++values_; cells_ > layout_.columns) {
      if (cells_ <= std::ssize(held_)) return;
      Fail(cells_, absl::StrCat("the row goes on with ", QuoteCell(text), "; ", Width()));
    } else if (held_.empty()) {
      // An earlier cell was empty if there are fewer values than cells.
      Take(values_ == cells_ ? text : "", values_);
    }
  }

  void EndRow() {
    if (values_ > 0) {
      EndFilledRow();
    } else if (layout_.columns == 1 && cells_ == 1 && quoted_empty_) {
      // This is how a missing value in a single column is told from a blank row.
      Take("", 1);
    }
    ++rows_.count;
    cells_ = values_ = 0;
  }

 private:
  RowParser(const CsvLayout& layout, int64_t skipped_rows, Elements elements)
      : layout_(layout),
        skipped_rows_(skipped_rows),
        rows_{std::move(elements)},
        held_(layout.chosen.empty() ? 0 : layout.first_row_cells) {}

  void Fail(int64_t column, std::string cause) {
    if (!done()) rows_.fault = {rows_.count + 1, column, std::move(cause)};
  }

  void Hold(absl::string_view text) {
    held_[cells_ - 1].assign(text.data(), text.size());
    // A stray quote runs on to the next one, and what lies between looks like one cell.
    if (!rows_.runaway_quote && std::ranges::any_of(text, IsLineEnd) &&
        std::ranges::count(text, layout_.separator) >= layout_.columns - 1) {
      rows_.runaway_quote = {
          rows_.count + 1, cells_,
          QuoteCell(text) + " was read as one cell; if it holds other rows, a quote is unmatched"};
    }
  }

  void Take(absl::string_view text, int64_t column) {
    if (text.empty()) {
      Fail(column, "the cell is empty; write a number, or nan");
    } else if (!rows_.elements.Add(text)) {
      Fail(column, rows_.elements.WhyRefused(text));
    } else if (rows_.elements.beyond_i64() && !rows_.beyond_i64) {
      rows_.beyond_i64 = {rows_.count + 1, column, Elements::WhyBeyondI64(text)};
    }
  }

  void EndFilledRow() {
    if (held_.empty() && values_ < std::min(cells_, layout_.columns)) Take("", values_ + 1);
    if (cells_ < layout_.columns) Fail(cells_ + 1, "the row ends early; " + Width());
    for (const int64_t column : layout_.chosen) Take(held_[column], column + 1);
    if (done()) return;
    rows_.last_filled = rows_.count + 1;
    ++rows_.filled;
  }

  std::string Width() const {
    return absl::StrCat(layout_.header.empty() ? "" : "the header in ", "row ", layout_.first_row,
                        " has ", layout_.columns, layout_.columns == 1 ? " column" : " columns");
  }

  const CsvLayout& layout_;
  const int64_t skipped_rows_;
  Rows rows_;
  // In the present row.
  int64_t cells_ = 0;
  int64_t values_ = 0;
  bool quoted_empty_ = false;
  // Its cells, if some are chosen, since they may be chosen in any order.
  std::vector<std::string> held_;
};

// Adds the likely reason for a fault, where the rows around it suggest one.
absl::Status Explain(const CellFault& fault, const Rows& rows, const CsvLayout& layout) {
  const bool too_wide = fault.column > layout.columns;
  if (too_wide && layout.header.empty() && fault.column <= layout.first_row_cells) {
    return CellError(
        layout.first_row, fault.column,
        absl::StrCat("the cell is empty, though row ", fault.row, " has a value there"));
  }
  std::string cause = fault.cause;
  const bool lacks_fraction = layout.columns == 2 && layout.header.empty() &&
                              absl::StartsWith(fault.cause, "the row ends early");
  if ((too_wide || lacks_fraction) && layout.separator == ',') {
    cause += "; a decimal comma or a thousands comma would split a number in two";
  }
  if (layout.columns == 1 && layout.separator == '\t' && absl::StrContains(fault.cause, "comma")) {
    cause += "; a .tsv file is split at tabs, and a .csv file at commas";
  }
  if (rows.filled == 0 && !layout.hint.empty()) cause += " (" + layout.hint + ")";
  return CellError(fault.row, fault.column, cause);
}

// Parses blocks of lines on several threads, and joins them in order. Stops at the first fault.
absl::StatusOr<Rows> ReadRows(const ByteSource& source, int64_t offset, const CsvLayout& layout,
                              const CsvOptions& options) {
  // One more than the cores keeps them busy while this thread reads and joins.
  const size_t most_pending = std::clamp(std::thread::hardware_concurrency(), 1U, 8U) + 1;
  Rows rows{Elements(options.types)};
  std::deque<std::future<Rows>> pending;
  while (!rows.fault && (offset < source.size() || !pending.empty())) {
    // A block must know how many of its rows to skip, and the type of the values before it.
    const size_t limit = rows.filled > 0 ? most_pending : 1;
    if (offset == source.size() || pending.size() >= limit) {
      rows.Append(pending.front().get());
      pending.pop_front();
      continue;
    }
    HP_ASSIGN_OR_RETURN(std::string text,
                        ReadLines(source, offset, options.block_bytes, !layout.chosen.empty()));
    offset += std::ssize(text);
    pending.push_back(std::async(RowParser::Parse, std::move(text), std::cref(layout),
                                 layout.skipped_rows - rows.count, rows.elements.Continuation()));
  }
  return rows;
}

absl::StatusOr<CsvLayout> ReadLayout(const ByteSource& source, int64_t offset,
                                     const CsvOptions& options) {
  for (int64_t bytes = 1 << 20;; bytes *= 4) {
    HP_ASSIGN_OR_RETURN(const std::string start, ReadLines(source, offset, bytes));
    HP_ASSIGN_OR_RETURN(CsvLayout layout, FindCsvLayout(start, options.dialect));
    if (layout.columns > 0) return layout;
    if (offset + bytes >= source.size()) {
      return absl::InvalidArgumentError("the file is empty, or has only blank rows");
    }
  }
}

}  // namespace

absl::StatusOr<TensorFile> ReadCsv(const ByteSource& source, int64_t offset,
                                   const CsvOptions& options) {
  HP_ASSIGN_OR_RETURN(const CsvLayout layout, ReadLayout(source, offset, options));
  HP_ASSIGN_OR_RETURN(Rows rows, ReadRows(source, offset, layout, options));
  if (rows.fault) return Explain(*rows.fault, rows, layout);
  if (rows.beyond_i64 && rows.elements.beyond_i64()) {
    return CellError(rows.beyond_i64->row, rows.beyond_i64->column, rows.beyond_i64->cause);
  }
  if (rows.filled == 0) {
    return CellError(layout.first_row, 1,
                     QuoteCell(layout.header[0]) + " starts a header, and no numbers follow it");
  }
  TensorFile file{.warnings = layout.notes};
  if (const std::optional<CellFault>& quote = rows.runaway_quote) {
    file.warnings.emplace_back(CellError(quote->row, quote->column, quote->cause).message());
  }
  // Such a row may be one whose values are all missing.
  const int64_t table_rows = rows.last_filled - layout.first_row + (layout.header.empty() ? 1 : 0);
  if (const int64_t blank = table_rows - rows.filled; blank > 0) {
    file.warnings.push_back(absl::StrCat(
        "skipped ", blank, blank == 1 ? " blank row" : " blank rows", " in the table"));
  }
  Shape shape = {rows.filled};
  const int64_t columns = layout.chosen.empty() ? layout.columns : std::ssize(layout.chosen);
  if (columns > 1) shape.push_back(columns);
  file.tensors.push_back(std::move(rows.elements).Finish(std::move(shape)));
  return file;
}

}  // namespace halfpipe::cli
