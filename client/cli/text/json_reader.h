// Nested JSON arrays as a tensor, and an object of them as a checkpoint.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cli/text/elements.h"
#include "halfpipe/tensor_file.h"

namespace halfpipe::cli {

// A bare number is a scalar. The strings "NaN", "Infinity" and "-Infinity" are those floats. With
// `only`, just that member of an object is read, and the others may hold anything.
absl::StatusOr<TensorFile> ReadJson(absl::string_view text, TextTypes types,
                                    const std::optional<std::string>& only = std::nullopt);

}  // namespace halfpipe::cli
