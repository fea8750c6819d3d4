// The gRPC server: its listening port, and the calls that are open on it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/tls_files.h"
#include "server/net/socket_address.h"
#include "server/rpc/exchange.h"

namespace halfpipe {

// Not thread-safe. One thread owns it, and calls Tick() several times a second.
class Server {
 public:
  struct Options {
    // HOST:PORT or unix:PATH.
    std::string listen;
    std::vector<SocketAddress> addresses;  // what `listen` resolves to
    TlsPaths tls;
    std::string token_file;
    absl::Duration max_run_time;
    absl::Duration keepalive_time;
  };

  // Opens the port. What it answers depends on the phase of `host`, which outlives the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Host& host, const Options& options);
  // Ends the calls that are left as UNAVAILABLE, and closes the port.
  virtual ~Server() = default;

  // The listening address. If port 0 was asked for, it has the port that the kernel chose.
  virtual const std::string& address() const = 0;
  // Starts the drain: notifies open calls of the host's phase, closes the port, and sends GOAWAY on
  // every connection. Open calls carry on.
  virtual void StopAccepting() = 0;
  // Whether a call is open that the drain should wait for.
  virtual bool has_work() const = 0;
  // Ends overdue calls, rereads the tokens and TLS files, and tells open calls of a change in
  // health.
  virtual void Tick() = 0;
};

}  // namespace halfpipe
