// The small text files that both ends read: certificates, keys, tokens and programs.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace halfpipe {

// Also reads a pipe. Refuses more than 16 MiB. An error names the file.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

}  // namespace halfpipe
