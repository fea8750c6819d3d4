// Text on its way into a request.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// A message with any other text in a string cannot be parsed, so the server could not say why.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace halfpipe
