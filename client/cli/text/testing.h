// Text in and out of memory, for tests.
#pragma once

#include <span>
#include <string>

#include "client/cli/text/reader.h"
#include "client/cli/text/writer.h"

namespace halfpipe::cli {

// As if `text` were the file `path`.
inline absl::StatusOr<TensorFile> ReadString(const std::string& path, const std::string& text,
                                             const TextOptions& options = {}) {
  return ReadText(path, *ByteSource::Over(std::as_bytes(std::span(text))), options);
}

inline std::string WriteString(const Tensor& tensor, TextFormat format) {
  std::string text;
  const absl::Status status = WriteText(tensor, format, [&](absl::string_view piece) {
    text.append(piece.data(), piece.size());
    return absl::OkStatus();
  });
  return status.ok() ? text : status.ToString();
}

// Each tensor as "NAME f32[2] [1.0, 2.5]", or the error's message.
inline std::string Describe(const absl::StatusOr<TensorFile>& file) {
  if (!file.ok()) return std::string(file.status().message());
  std::string text;
  for (const FileTensor& entry : file->tensors) {
    if (file->is_checkpoint) text += entry.name + " ";
    text += entry.tensor.type().ToString() + " " + WriteString(entry.tensor, TextFormat::kJson);
  }
  text.pop_back();
  return text;
}

}  // namespace halfpipe::cli
