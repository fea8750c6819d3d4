// Whose work a task is, and by when it must be done.
#pragma once

#include <cstdint>

#include "server/schedule/policy.h"

namespace halfpipe {

struct Caller {
  // Calls with the same `client` count as one client in fair queuing.
  uint64_t client = 0;
  // For the log.
  uint64_t request_id = 0;
  // On the clock of Now().
  double deadline = kNever;
};

}  // namespace halfpipe
