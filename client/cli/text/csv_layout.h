// What the start of a CSV file says about the rest: its separator, its header and its width.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe::cli {

struct CsvDialect {
  // For a file whose first rows show no semicolon or tab.
  char separator = ',';
  // By default, the first row is a header only if it clearly holds names.
  std::optional<bool> has_header;
  // The columns to read, as in "width,height" or "2-65": names from the header, numbers from 1, and
  // ranges of numbers. By default, all.
  std::optional<std::string> columns;
};

struct CsvLayout {
  char separator = ',';
  // The first row that is not blank, counted from 1 as in a spreadsheet, or 0 if there is none.
  int64_t first_row = 0;
  // That row's cells, and how many are left without the empty ones at its end.
  int64_t first_row_cells = 0;
  int64_t columns = 0;
  // The rows before the data: a `sep=` line, blank rows and the header.
  int64_t skipped_rows = 0;
  // Its first cells. Empty if the first row is data.
  std::vector<std::string> header;
  // The chosen columns in their order, counted from 0. Empty for all.
  std::vector<int64_t> chosen;
  std::vector<std::string> notes;
  // What to add to the cause if the first row of data has a fault.
  std::string hint;
};

// `start` is whole lines from the start of the file.
absl::StatusOr<CsvLayout> FindCsvLayout(absl::string_view start, const CsvDialect& dialect);

// INVALID_ARGUMENT, as "row 2, column 3: CAUSE".
absl::Status CellError(int64_t row, int64_t column, absl::string_view cause);

}  // namespace halfpipe::cli
