// File descriptors, and the loops that every use of them needs. Errors leave out the path.
#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// Closes the descriptor that it is given, which may be a failed call's -1.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  bool ok() const { return fd_ >= 0; }
  int get() const { return fd_; }

 private:
  int fd_;
};

// The status for errno.
absl::Status LastError(absl::string_view action);

// An empty file in memory. It stands in for a pipe where a format needs seeking.
absl::StatusOr<Descriptor> CreateMemoryFile();

absl::Status WriteAll(const Descriptor& file, std::span<const std::byte> bytes);

// Copies from the present position of `from` to its end.
absl::Status CopyAll(const Descriptor& from, const Descriptor& to);

}  // namespace halfpipe
