// Who may call the server.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// The bearer tokens of a file, one a line. A line that starts with # is a comment. Thread-safe.
class TokenFile {
 public:
  explicit TokenFile(std::string path) : path_(std::move(path)) {}

  // If the file cannot be read, the tokens stay as they were. A file with none is an error too,
  // but does revoke them.
  absl::Status Read();
  // `authorization` is a header's value. The time taken says nothing about any token.
  bool Accepts(absl::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest DigestOf(absl::string_view token);

  const std::string path_;
  mutable std::mutex mutex_;
  std::vector<Digest> digests_;
};

}  // namespace halfpipe
