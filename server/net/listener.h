// The server's listening sockets. gRPC's own listener will not do: it stops accepting for good once
// it runs out of file descriptors, and it hides each connection's socket, which ReceiveLimiter
// needs.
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
  // Takes ownership of a new connection's non-blocking socket. It runs on the listener's thread.
  using OnConnection = std::function<void(int socket, const SocketAddress& peer)>;

  // Binds those of `addresses` that belong to this machine. They all get the same port, which is a
  // free one if theirs is 0.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(std::vector<SocketAddress> addresses);
  // Further connections are refused.
  ~Listener();

  // Starts to accept, and raises the process's limit on file descriptors to the hard limit. A
  // connection that would take one of the last few is closed at once, so that the server can still
  // open files.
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
