// The port, and the calls that are open on it.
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

// For one thread, which calls Tick() several times a second.
class Server {
 public:
  struct Options {
    // HOST:PORT or unix:PATH.
    std::string listen;
    std::vector<SocketAddress> addresses;  // of `listen`
    TlsPaths tls;
    std::string token_file;
    absl::Duration max_run_time;
    absl::Duration keepalive_time;
  };

  // Opens the port. What it answers depends on the phase of `host`, which outlives the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Host& host, const Options& options);
  // Ends the calls that are left as UNAVAILABLE, and closes the port.
  virtual ~Server() = default;

  // With the port that was chosen, if that was 0.
  virtual const std::string& address() const = 0;
  // Tells open calls of the host's phase, closes the port, and tells every connection to go away.
  // Calls that are open carry on.
  virtual void StopAccepting() = 0;
  // Whether a call is open that the drain should wait for.
  virtual bool has_work() const = 0;
  // Ends overdue calls, rereads the tokens and TLS files, and tells open calls of a change in
  // health.
  virtual void Tick() = 0;
};

}  // namespace halfpipe
