// The files and tokens that prove who a client is.
#pragma once

#include <chrono>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "halfpipe/client_options.h"

namespace halfpipe {

// Finds the mistakes that gRPC would report only as a connection that never comes.
absl::Status CheckTlsFiles(const TlsOptions& tls);

// The present bearer token. Thread-safe.
class TokenSource {
 public:
  explicit TokenSource(const ClientOptions& options)
      : file_(options.token_file), token_(options.token) {}

  // Call once, before the rest.
  absl::Status Load();
  // At most a second behind the file. While that is missing or damaged, the last good token.
  std::string Current();
  // Looks at the file now, and returns whether it holds another token than `refused`.
  bool HasOtherThan(const std::string& refused);

 private:
  absl::Status ReadFile();

  const std::string file_;
  std::mutex mutex_;
  std::string token_;
  std::chrono::steady_clock::time_point next_read_;
};

}  // namespace halfpipe
