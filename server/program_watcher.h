// The thread that rereads --programs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/rpc/exchange.h"
#include "server/store/load.h"

namespace halfpipe {

// Call it before any thread starts. SIGHUP then never ends the process, and only the watcher
// receives it.
void BlockReloadSignal();

// Loads the folders into `host.programs`. From then on a thread of its own rereads them when they
// change, and on SIGHUP. It runs until the process ends, so `host` must never be destroyed.
absl::Status WatchPrograms(const std::vector<std::string>& folders,
                           const std::vector<LoadSource>& sources, Host& host);

}  // namespace halfpipe
