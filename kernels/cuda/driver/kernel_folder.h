// Compiled kernels on disk, so that a restarted server need not compile them again.
//
// NVRTC has a disk cache too, but only from CUDA 12.9 on. It is part of the driver's JIT cache, so
// only the process's environment can place or bound it, and it cannot be tested without a driver.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe::cuda {

// One file for each key, named by the key's SHA-256 and starting with a checksum. Threads and
// processes may share a folder without a lock. A damaged file, or any I/O error, is a miss.
class KernelFolder {
 public:
  static constexpr int64_t kDefaultLimitBytes = int64_t{256} << 20;

  // With an empty path it keeps nothing.
  explicit KernelFolder(std::filesystem::path path = {}, int64_t limit_bytes = kDefaultLimitBytes)
      : path_(std::move(path)), limit_bytes_(limit_bytes) {}

  // Creates the folder, for this user alone, if it is missing. An error says why new kernels cannot
  // be kept; those that the folder already holds may still be read.
  absl::Status MakeWritable() const;

  std::optional<std::string> Read(absl::string_view key) const;
  // Then removes the least recently used kernels until the rest fit the limit. It never removes a
  // file that is not its own.
  void Write(absl::string_view key, absl::string_view image) const;

 private:
  void Trim() const;

  std::filesystem::path path_;
  int64_t limit_bytes_;
};

}  // namespace halfpipe::cuda
