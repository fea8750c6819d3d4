// The files and tokens that prove who a client is.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/client_options.h"
#include "kernels/base/mutex.h"
#include "proto/tls_files.h"

namespace halfpipe {

// What all of a client's connections share to set up TLS.
struct ChannelSecurity {
  // Validates the TLS files now, because gRPC would report a bad one only as a failure to connect.
  static absl::StatusOr<ChannelSecurity> Open(const ClientOptions& options);

  // Null for plain text.
  std::shared_ptr<TlsReloader> tls;
  // As in TlsOptions.
  std::string server_name;
};

// The present bearer token. Thread-safe.
class TokenSource {
 public:
  explicit TokenSource(const ClientOptions& options)
      : file_(options.token_file), fixed_token_(options.token) {}

  // Call once, before the rest.
  absl::Status Load();
  // Rereads the file at most once a second. While it is missing or damaged, returns the last good
  // token.
  std::string Current();
  // Rereads the file now, and returns whether its token differs from `refused`.
  bool HasOtherThan(const std::string& refused);
  // What to tell a caller whose token `sent` was refused. It never holds the token.
  std::string Advice(const std::string& sent) const;

 private:
  absl::Status ReadFile() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string file_;
  const std::string fixed_token_;  // used if there is no `file_`
  Mutex mutex_;
  std::string file_token_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point next_read_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
