// Replacing a file whole, so that a failure or an interruption leaves it as it was.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/tensor/file/descriptor.h"

namespace halfpipe {

// Writes a temporary file, the draft, in the target's folder, and renames it over the target in
// Commit(). The draft is opened with O_TMPFILE, so it has no name until then and vanishes however
// the process ends. On a file system without O_TMPFILE, such as NFS, it is a hidden file instead,
// which RemoveDraftsBeforeExit() cleans up.
//
// Symbolic links are followed and kept, and so are an old file's permissions. A read-only file is
// refused, even for root. A pipe or a device is written directly. Errors leave out the path.
class OutputFile {
 public:
  enum class Access : uint8_t { kSequential, kSeekable };

  static absl::StatusOr<std::unique_ptr<OutputFile>> Open(const std::string& path, Access access);
  // Finds what would make Open() or Commit() fail, and changes nothing.
  static absl::Status Check(const std::string& path);

  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  // Discards the draft unless it was committed.
  ~OutputFile();

  absl::Status Write(std::span<const std::byte> bytes) { return WriteAll(draft_, bytes); }
  // As lseek(). Requires Access::kSeekable.
  absl::StatusOr<int64_t> Seek(int64_t offset, int whence);
  absl::Status Commit();

 private:
  OutputFile() = default;

  absl::Status OpenStream(const std::string& path, Access access);
  absl::Status CreateDraft(mode_t mode);
  absl::Status Rename();

  Descriptor draft_;
  // Empty for a pipe or a device.
  std::filesystem::path target_;
  // Empty while the draft has no name.
  std::string draft_path_;
  // For a pipe or device that needs seeking, the draft is in memory, and Commit() copies it here.
  Descriptor stream_;
};

// For a program that is about to die of a signal: removes every draft that has a name, and blocks
// any thread that would name another. It takes a lock, so it is not for a signal handler.
void RemoveDraftsBeforeExit();

}  // namespace halfpipe
