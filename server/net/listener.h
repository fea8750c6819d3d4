// The server's listening sockets. gRPC's own listener never accepts again once it has run out of
// file descriptors, and does not tell which socket a connection has.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/net/socket_address.h"

namespace halfpipe {

class Listener {
 public:
  // Takes over a new connection's socket, which does not block. It runs on the listener's thread.
  using OnConnection = std::function<void(int socket, const SocketAddress& peer)>;

  // Binds those of `addresses` that this machine has. They get one port, a free one if theirs is 0.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(std::vector<SocketAddress> addresses);
  // Further connections are refused.
  ~Listener();

  // Also raises the process's limit of file descriptors as far as it may. Connections that would
  // take the last few are closed at once, so that the server can still read its files.
  void Start(OnConnection on_connection);
  uint16_t port() const { return port_; }

 private:
  Listener() = default;
  // Returns 0 or an errno.
  int Bind(SocketAddress address);
  void Run();
  void Accept(int listening);
  void WarnOfShortage(const std::string& cause);

  std::vector<int> sockets_;
  std::string unix_path_;
  uint16_t port_ = 0;
  OnConnection on_connection_;
  int64_t first_spare_descriptor_ = 0;
  double next_warning_time_ = 0;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace halfpipe
