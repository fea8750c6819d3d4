// The small text files that both ends read: certificates, keys, tokens and programs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// Also reads a pipe. Refuses more than 16 MiB. An error names the file.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

// The lines of a token file that are neither blank nor comments. They point into `text`.
std::vector<absl::string_view> TokensIn(absl::string_view text);

}  // namespace halfpipe
