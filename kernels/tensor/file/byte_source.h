// Reading bytes from a file or from memory.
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
  // With `accept_pipe`, a pipe is read to its end now, and held in memory.
  static absl::StatusOr<std::unique_ptr<ByteSource>> Open(const std::string& path,
                                                          bool accept_pipe = false);
  // `bytes` must outlive the result.
  static std::unique_ptr<ByteSource> Over(std::span<const std::byte> bytes);

  virtual ~ByteSource() = default;

  int64_t size() const { return size_; }
  // Whether reads should come in order, as for a compressed stream, where seeking means decoding
  // all the bytes before the offset.
  virtual bool sequential() const { return false; }
  // The range must lie within size().
  virtual absl::Status Read(int64_t offset, std::span<std::byte> out) const = 0;
  // Stops early at the end of the source.
  absl::StatusOr<std::string> ReadText(int64_t offset, int64_t max_bytes) const;

 protected:
  explicit ByteSource(int64_t size) : size_(size) {}

 private:
  int64_t size_;
};

}  // namespace halfpipe
