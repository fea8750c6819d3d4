// The system calls that the data directory makes, with their errors as statuses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe::durable {

using Bytes = std::span<const std::byte>;

// RESOURCE_EXHAUSTED for a full disk, a quota or a file-size limit, and otherwise UNAVAILABLE.
// `action` completes "cannot ...".
absl::Status DiskError(int error, absl::string_view action);

// An open file or folder. Errors show only the last part of its path, since callers get to see
// them.
class File {
 public:
  // `flags` are those of open(2). A new file is for its owner alone.
  static absl::StatusOr<File> Open(const std::string& path, int flags);

  File() = default;
  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), name_(std::move(other.name_)) {}
  File& operator=(File other) noexcept;
  ~File();

  int descriptor() const { return descriptor_; }

  // DATA_LOSS if the file ends first.
  absl::Status Read(int64_t offset, std::span<std::byte> to) const;
  // Fills a new file. Aligned memory bypasses the page cache, which would hold a second copy of it.
  absl::Status Write(Bytes contents) const;
  // Makes a file's contents, or a folder's entries, survive a power cut.
  absl::Status Sync() const;
  // `operation` is that of flock(2). Returns false if LOCK_NB finds the lock taken.
  absl::StatusOr<bool> Lock(int operation) const;

 private:
  absl::Status Failure(absl::string_view verb) const;

  int descriptor_ = -1;
  std::string name_;
};

absl::Status SyncPath(const std::string& path);
// Makes a folder and its missing parents, for their owner alone, and syncs their entries.
absl::Status MakeFolders(const std::string& path);
// Renames within `folder`, and syncs it.
absl::Status Rename(const std::string& folder, absl::string_view from, absl::string_view to);
// A folder that does not exist is empty.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path);
// 0 if there is no such file.
int64_t FileBytes(const std::string& path);

}  // namespace halfpipe::durable
