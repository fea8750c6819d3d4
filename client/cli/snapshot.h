// All the resident tensors under a prefix, as they were at one moment.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/client.h"

namespace halfpipe::cli {

// The tensor named `prefix`, and those whose names continue it with a dot. NOT_FOUND if there is
// none, and ABORTED if other calls keep adding or deleting such names.
absl::StatusOr<std::map<std::string, Tensor>> GetPrefix(const Client& client,
                                                        const std::string& prefix,
                                                        const CallOptions& options);

// The names that `put PREFIX` and `--load=PREFIX=...` turn back into these: without the prefix and
// its dot. The tensor named `prefix` itself gets the empty name.
absl::StatusOr<std::map<std::string, Tensor>> WithoutPrefix(
    const std::string& prefix, const std::map<std::string, Tensor>& tensors);

absl::Status NoTensorUnder(const std::string& prefix);

}  // namespace halfpipe::cli
