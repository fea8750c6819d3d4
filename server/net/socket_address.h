// Where a socket listens, or who is at its other end.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

struct SocketAddress {
  // Takes HOST:PORT, unix:PATH or unix-abstract:NAME. A host name may resolve to several addresses.
  static absl::StatusOr<std::vector<SocketAddress>> Resolve(absl::string_view text);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  bool is_unix() const { return storage.ss_family == AF_UNIX; }
  // Whether only this machine can reach a listener at this address. A wildcard is not local, though
  // it is for a client that connects to it.
  bool is_local() const;
  // 0.0.0.0 or [::].
  bool is_wildcard() const;
  // Empty, unless it is a Unix socket in the file system.
  std::string path() const;

  // These three are for IP addresses.
  uint16_t port() const;
  void set_port(uint16_t port);
  // As in 10.0.0.7:41822 or [::1]:41822. An IPv4 address that is mapped to IPv6 takes the first
  // form.
  std::string ToString() const;

  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
};

}  // namespace halfpipe
