// A table of numbers in CSV or TSV, as a tensor.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/cli/text/csv_layout.h"
#include "client/cli/text/elements.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"

namespace halfpipe::cli {

struct CsvOptions {
  TextTypes types;
  CsvDialect dialect;
  // About this many bytes, in whole lines, go to a thread at a time.
  int64_t block_bytes = 1 << 20;
};

// Reads from `offset` on. One column gives a vector, and several a matrix. The text is never all in
// memory. What was skipped is in the result's warnings.
absl::StatusOr<TensorFile> ReadCsv(const ByteSource& source, int64_t offset,
                                   const CsvOptions& options);

}  // namespace halfpipe::cli
