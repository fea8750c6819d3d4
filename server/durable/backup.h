// Backups. A backup is a data directory, so restoring one is the same copy in the other direction.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace halfpipe::durable {

struct CopyReport {
  int64_t tensors = 0;
  int64_t bytes = 0;  // of the new directory
};

// Both check every checksum, and sync what they write. `to` must be new or empty, and no server
// takes it for a data directory before it is complete.
//
// Copies one moment of a directory that a server in another process may be writing.
absl::StatusOr<CopyReport> BackUp(const std::string& from, const std::string& to);
// Changes nothing in `from`, which may be read-only.
absl::StatusOr<CopyReport> RestoreBackup(const std::string& from, const std::string& to);

}  // namespace halfpipe::durable
