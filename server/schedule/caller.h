// Whose work a task is, and by when it must be done.
#pragma once

#include <cstdint>

#include "server/schedule/policy.h"

namespace halfpipe {

struct Caller {
  // Calls with the same `client` share one fair part of each device.
  uint64_t client = 0;
  // For the log.
  uint64_t request_id = 0;
  // On the clock of Now().
  double deadline = kNever;
};

}  // namespace halfpipe
