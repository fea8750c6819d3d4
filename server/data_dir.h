// What --data_dir, --backup and --restore do, with errors and log lines that name the directory.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/durable/data_directory.h"
#include "server/engine/engine.h"
#include "server/telemetry/metrics.h"

namespace halfpipe {

// Null if `path` is empty.
absl::StatusOr<std::unique_ptr<durable::DataDirectory>> LockDataDir(const std::string& path,
                                                                    Metrics& metrics);
// Reads it into the engine, which then keeps its tensors there. `directory` may be null.
absl::Status ServeDataDir(durable::DataDirectory* directory, Engine& engine);
// Copies the directory to `backup`, or makes it from `restore`. One of the two is not empty.
absl::Status CopyDataDir(const std::string& path, const std::string& backup,
                         const std::string& restore);

}  // namespace halfpipe
