// The tensors that a command line names.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/client.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"

namespace halfpipe::cli {

// The path itself, or for "-" that of standard input.
std::string PathOf(const std::string& argument);

// Warnings go to stderr.
class InputReader {
 public:
  // Floats are converted to `float_dtype`, if given. `has_header` is about tables in text.
  InputReader(std::optional<DType> float_dtype, std::optional<bool> has_header)
      : float_dtype_(float_dtype), has_header_(has_header) {}

  // `text` is a literal, the path of a file, folder or pipe, or PATH:TENSOR for one tensor of a
  // checkpoint or some columns of a table, which then count as a file of their own. A type may
  // come first, as in f16:x.csv.
  absl::StatusOr<TensorFile> ReadSource(const std::string& text);

  // Each argument is NAME=SOURCE, NAME=@RESIDENT, NAME=TYPE as in "x=f16[2, 3]", or a checkpoint
  // whose tensors go by their own names.
  absl::StatusOr<Inputs> ReadInputs(std::span<const std::string> arguments);

 private:
  struct Source;

  absl::StatusOr<TensorFile> ReadFile(const Source& source);
  absl::StatusOr<Input> ReadInput(const std::string& source);
  absl::Status AddCheckpoint(const std::string& path, Inputs& inputs);

  const std::optional<DType> float_dtype_;
  const std::optional<bool> has_header_;
  // Several inputs may come from one pipe, which can be read only once.
  std::map<std::string, std::shared_ptr<const ByteSource>> pipes_;
};

}  // namespace halfpipe::cli
