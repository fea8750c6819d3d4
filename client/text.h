// Validation of the text that goes into a request.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// Protobuf strings must be UTF-8. The server could not parse such a request, and so could not say
// which text is at fault; this check can.
absl::Status CheckUtf8(absl::string_view what, absl::string_view text);

}  // namespace halfpipe
