// Names that a tensor's content determines, so they mean the same on every server.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "halfpipe/tensor.h"

namespace halfpipe {

inline constexpr absl::string_view kContentNamePrefix = "sha256.";

// "sha256." and the lowercase digest of the type, as in "f16[2, 3]", a newline, and the bytes.
std::string ContentName(const Tensor& tensor);

}  // namespace halfpipe
