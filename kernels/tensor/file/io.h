// Reading bytes from a file or from memory, and replacing a file whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace halfpipe {

// Errors leave out the path, which the caller adds.
class ByteSource {
 public:
  static absl::StatusOr<std::unique_ptr<ByteSource>> Open(const std::string& path);
  // `bytes` must outlive the result.
  static std::unique_ptr<ByteSource> Over(std::span<const std::byte> bytes);

  virtual ~ByteSource() = default;

  int64_t size() const { return size_; }
  // The range must lie within size().
  virtual absl::Status Read(int64_t offset, std::span<std::byte> out) const = 0;
  // Stops early at the end of the source.
  absl::StatusOr<std::string> ReadText(int64_t offset, int64_t max_bytes) const;

 protected:
  explicit ByteSource(int64_t size) : size_(size) {}

 private:
  int64_t size_;
};

// Writes the pieces beside the file that `path` leads to, and renames the result over it. A pipe or
// a device is written directly.
absl::Status ReplaceFile(const std::string& path,
                         std::span<const std::span<const std::byte>> pieces);

}  // namespace halfpipe
