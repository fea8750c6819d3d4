// Splitting CSV text into rows and cells, with libcsv.
#pragma once

#include <csv.h>

#include <cstddef>

#include "absl/strings/string_view.h"

namespace halfpipe::cli {

// Calls the visitor's `Cell(text, quoted)` for each cell, without the spaces around it, and
// `EndRow()` after each row, blank ones included. Stops soon after its `done()` is true. `quoted`
// is reliable only for an empty cell. Returns false if the text ends inside quotes.
template <typename Visitor>
bool VisitRecords(absl::string_view text, char separator, Visitor& visitor) {
  struct State {
    Visitor& visitor;
    bool after_carriage_return = false;
  } state{visitor};
  const auto on_cell = [](void* data, size_t size, void* context) {
    State& state = *static_cast<State*>(context);
    state.after_carriage_return = false;
    absl::string_view cell(static_cast<const char*>(data), size);
    // libcsv trims only outside quotes.
    while (!cell.empty() && cell.front() == ' ') cell.remove_prefix(1);
    while (!cell.empty() && cell.back() == ' ') cell.remove_suffix(1);
    if (!state.visitor.done()) state.visitor.Cell(cell, data != nullptr);
  };
  // libcsv reports the two characters of a CRLF as two ends of rows.
  const auto on_row = [](int terminator, void* context) {
    State& state = *static_cast<State*>(context);
    const bool repeated = terminator == '\n' && state.after_carriage_return;
    state.after_carriage_return = terminator == '\r';
    if (!repeated && !state.visitor.done()) state.visitor.EndRow();
  };

  // libcsv has no way to stop, so it gets the text in slices.
  constexpr size_t kSliceBytes = 16 << 10;
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL | CSV_EMPTY_IS_NULL);
  csv_set_delim(&parser, separator);
  csv_set_blk_size(&parser, kSliceBytes);
  bool ok = true;
  for (size_t at = 0; ok && at < text.size() && !visitor.done(); at += kSliceBytes) {
    const absl::string_view slice = text.substr(at, kSliceBytes);
    ok = csv_parse(&parser, slice.data(), slice.size(), on_cell, on_row, &state) == slice.size();
  }
  // Strict only now, since a header may hold a bare quote, as in: size 5".
  csv_set_opts(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_EMPTY_IS_NULL);
  ok = visitor.done() || (ok && csv_fini(&parser, on_cell, on_row, &state) == 0);
  csv_free(&parser);
  return ok;
}

}  // namespace halfpipe::cli
