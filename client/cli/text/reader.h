// Tensors from text: files of CSV, TSV or JSON, and literals on the command line.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/text/elements.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"

namespace halfpipe::cli {

struct TextOptions {
  TextTypes types;
  // Whether a table's first row is a header. By default it is one if it clearly holds names.
  std::optional<bool> has_header;
  // The one member to read of a JSON object, or a table's columns as in CsvDialect.
  std::optional<std::string> part;
};

// Whether a file may be text: it ends in .csv, .tsv, .json or .txt, or has no extension, as a pipe.
bool MayBeText(const std::string& path);

// Whether the first bytes of such a file are text, and not those of a binary format or of a
// checkpoint's index.
absl::StatusOr<bool> IsText(const ByteSource& source);

// The extension of `path` gives the format, or else the first character does. The encoding is
// UTF-8, or UTF-16 with a byte-order mark. Errors and warnings leave out the path.
absl::StatusOr<TensorFile> ReadText(const std::string& path, const ByteSource& source,
                                    const TextOptions& options);

// Whether it is a number, true or false, or in square brackets.
bool IsLiteral(absl::string_view text);
// Such a value, or a JSON array.
absl::StatusOr<TensorFile> ReadLiteral(absl::string_view text, TextTypes types);

}  // namespace halfpipe::cli
