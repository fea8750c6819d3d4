// The rules for the names of inputs and resident tensors.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

inline constexpr size_t kMaxNameBytes = 1024;

// An ASCII identifier, which dotted parts may follow, as in `layers.0.weight`.
absl::Status CheckInputName(absl::string_view name);
// Any text without control characters; "sha256." must be followed by a digest.
absl::Status CheckResidentName(absl::string_view name);

// A caller's text as messages show it: in quotes, clipped, with control characters escaped.
std::string Quoted(absl::string_view text);

}  // namespace halfpipe
