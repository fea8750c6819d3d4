// Errors whose text must be the same on every device.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

namespace halfpipe {

// For a gathered index, as the program gave it, along an axis of `limit` elements.
absl::Status IndexOutOfRange(int64_t index, int64_t limit);

}  // namespace halfpipe
