// Text on its way into a request.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// Also reads a pipe. Refuses more than 16 MiB. An error names the file.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

// A message with any other text in a string cannot be parsed, so the server could not say why.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace halfpipe
