// The PEM files of one end of a TLS connection, which may be renewed while the program runs.
//
// gRPC's own file watcher hands on whatever it reads, and aborts the process on an empty key or
// certificate, which is what a file holds for a moment when it is rewritten in place.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

// An empty path is a file that is not used. The certificate and the key come together.
struct TlsPaths {
  std::string certificate;
  std::string key;
  std::string ca;
};

// The validated contents of those files: each is complete, and the key matches the certificate.
struct TlsPem {
  std::string certificate;
  std::string key;
  std::string ca;

  bool operator==(const TlsPem&) const = default;
};

// Keeps the last good contents of the files. Thread-safe.
class TlsReloader {
 public:
  // Gets one line that names the file and its fault, once for each new fault. It runs inside
  // Current(), and must not call back into the reloader.
  using Warn = std::function<void(const std::string&)>;

  // Fails, and names the file, unless all of them are good now.
  static absl::StatusOr<std::unique_ptr<TlsReloader>> Open(
      TlsPaths paths, Warn warn, std::chrono::milliseconds period = std::chrono::seconds(1));

  // Rereads the files if `period` has passed since the last time, so it is cheap to call often.
  // The result is never null, and is the same pointer until the contents change. The certificate
  // and key change together, and the authorities independently of them.
  std::shared_ptr<const TlsPem> Current();

 private:
  TlsReloader(TlsPaths paths, Warn warn, std::chrono::milliseconds period)
      : paths_(std::move(paths)), warn_(std::move(warn)), period_(period) {}

  // Rereads the files, adopts those that are valid, and returns the first error.
  absl::Status Reload() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const TlsPaths paths_;
  const Warn warn_;
  const std::chrono::milliseconds period_;

  Mutex mutex_;
  std::shared_ptr<const TlsPem> pem_ ABSL_GUARDED_BY(mutex_) = std::make_shared<TlsPem>();
  std::chrono::steady_clock::time_point next_read_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_fault_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
