// Which file a folder of weights stands for.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace halfpipe {

// The path of the first of these that the folder has: model.safetensors, its index, the only
// *.safetensors.index.json, or the only .safetensors or .npz file. Letter case does not matter,
// and hidden files do not count. An error names the folder.
absl::StatusOr<std::string> FindCheckpoint(const std::string& folder);

}  // namespace halfpipe
