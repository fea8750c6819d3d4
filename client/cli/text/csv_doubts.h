// Tables that read cleanly as numbers, though their writer may have meant other numbers.
//
// Each check fails if the other meaning is the likely one, and adds to the layout's notes if it is
// only possible. A clean file can be told from some of these by nothing, so those are not refused.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "client/cli/text/csv_layout.h"

namespace halfpipe::cli {

// Whether the cells are 0, 1, 2 and so on, as pandas names the columns of a plain array.
bool CountsFromZero(std::span<const std::string> cells);

// For a first row that is about to be read as data, but may label the columns with numbers.
absl::Status CheckNumericHeader(std::span<const std::string> first,
                                std::span<const std::string> second, CsvLayout& layout);

// Says that the first row was read as data, and how to skip it.
void NoteNumericHeader(CsvLayout& layout);

// For two columns with no header, which may be one column of unquoted decimal commas.
absl::Status CheckDecimalCommas(absl::string_view start, CsvLayout& layout);

// For semicolons, which come from the countries that write a thousand as 1.000.
void CheckThousandsPoints(absl::string_view start, CsvLayout& layout);

}  // namespace halfpipe::cli
