// The files and tokens that prove who a client is.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/client_options.h"
#include "proto/tls_files.h"

namespace halfpipe {

// What all of a client's connections share to set up TLS.
struct ChannelSecurity {
  // Finds the mistakes that gRPC would report only as a connection that never comes.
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
      : file_(options.token_file), token_(options.token) {}

  // Call once, before the rest.
  absl::Status Load();
  // At most a second behind the file. While that is missing or damaged, the last good token.
  std::string Current();
  // Looks at the file now, and returns whether it holds another token than `refused`.
  bool HasOtherThan(const std::string& refused);
  // What to tell a caller whose token `sent` was refused. It never holds the token.
  std::string Advice(const std::string& sent) const;

 private:
  absl::Status ReadFile();

  const std::string file_;
  std::mutex mutex_;
  std::string token_;
  std::chrono::steady_clock::time_point next_read_;
};

}  // namespace halfpipe
