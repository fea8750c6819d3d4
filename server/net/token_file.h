// Authentication by bearer token.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

// The bearer tokens of a file, one a line. A line that starts with # is a comment. Thread-safe.
class TokenFile {
 public:
  explicit TokenFile(std::string path) : path_(std::move(path)) {}

  // Rereads the file. If it cannot be read, the old tokens stay valid. A file with no token is an
  // error too, but it does revoke them.
  absl::Status Read();
  // `authorization` is the value of that header. The comparison takes constant time.
  bool Accepts(absl::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest DigestOf(absl::string_view token);

  const std::string path_;
  mutable Mutex mutex_;
  std::vector<Digest> digests_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
