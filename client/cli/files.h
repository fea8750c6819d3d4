// The tensors that a command line names, and the file that it writes.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/client.h"
#include "halfpipe/tensor_file.h"

namespace halfpipe::cli {

// The path itself, or for "-" that of standard input.
std::string PathOf(const std::string& argument);

// `source` is the path of a file, folder or pipe, or PATH:TENSOR for one tensor of a checkpoint,
// which then counts as a file of its own. Floats are converted to `dtype`, if given. Warnings go to
// stderr.
absl::StatusOr<TensorFile> ReadSource(const std::string& source, std::optional<DType> dtype);

// Each argument is NAME=SOURCE, NAME=@RESIDENT, NAME=TYPE as in "x=f16[2, 3]", or a checkpoint
// whose tensors go by their own names.
absl::StatusOr<Inputs> ReadInputs(std::span<const std::string> arguments,
                                  std::optional<DType> dtype);

// Finds, before any work is done, what would keep `count` tensors from being written to `path`.
absl::Status CheckOutputFile(const std::string& path, size_t count);
absl::Status WriteOutputFile(const std::string& path, const std::map<std::string, Tensor>& tensors);

}  // namespace halfpipe::cli
