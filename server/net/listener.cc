#include "server/net/listener.h"

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/schedule/worker_pool.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

// A server that was killed leaves its socket's file behind.
void RemoveIfStale(const SocketAddress& address) {
  std::error_code ignored;
  if (!std::filesystem::is_socket(address.path(), ignored)) return;
  const int probe = socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0);
  if (connect(probe, address.get(), address.size) != 0 && errno == ECONNREFUSED) {
    unlink(address.path().c_str());
  }
  close(probe);
}

// As in gRPC, either 0.0.0.0 or [::] listens on both IPv4 and IPv6, so Open() chooses the family.
SocketAddress WildcardOf(sa_family_t family, uint16_t port) {
  SocketAddress address;
  address.storage.ss_family = family;
  address.set_port(port);
  return address;
}

int64_t RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT_MAX));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(std::vector<SocketAddress> addresses) {
  std::unique_ptr<Listener> listener(new Listener);
  const auto is_not_here = [](int error) {
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
  };
  int error = 0;
  for (SocketAddress& address : addresses) {
    if (listener->port_ != 0) address.set_port(listener->port_);
    if (address.is_wildcard()) {
      error = listener->Bind(WildcardOf(AF_INET6, address.port()));
      if (is_not_here(error)) error = listener->Bind(WildcardOf(AF_INET, address.port()));
    } else {
      error = listener->Bind(address);
    }
    if (error != 0 && !is_not_here(error)) return absl::UnavailableError(std::strerror(error));
  }
  if (listener->sockets_.empty()) return absl::UnavailableError("it is not this machine's");
  return listener;
}

int Listener::Bind(SocketAddress address) {
  const int listening = socket(address.storage.ss_family, SOCK_STREAM | kSocketFlags, 0);
  if (listening < 0) return errno;
  if (address.is_unix()) {
    RemoveIfStale(address);
  } else {
    SetOption(listening, SOL_SOCKET, SO_REUSEADDR, 1);
  }
  if (address.storage.ss_family == AF_INET6) SetOption(listening, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // The kernel cuts the backlog to its own limit.
  if (bind(listening, address.get(), address.size) != 0 || listen(listening, INT_MAX) != 0) {
    const int error = errno;
    close(listening);
    return error;
  }
  sockets_.push_back(listening);
  unix_path_ = address.path();
  if (!address.is_unix() && getsockname(listening, address.get(), &address.size) == 0) {
    port_ = address.port();
  }
  return 0;
}

Listener::~Listener() {
  closing_ = true;
  if (!unix_path_.empty()) unlink(unix_path_.c_str());
  // Wakes the accepting thread from poll().
  for (const int listening : sockets_) shutdown(listening, SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  for (const int listening : sockets_) close(listening);
}

void Listener::Start(OnConnection on_connection) {
  on_connection_ = std::move(on_connection);
  const int64_t limit = RaiseDescriptorLimit();
  first_spare_descriptor_ = limit - std::clamp<int64_t>(limit / 8, 16, 256);
  thread_ = std::thread(&Listener::Run, this);
}

void Listener::Run() {
  pthread_setname_np(pthread_self(), "hp-accept");
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  for (const int listening : sockets_) watched.push_back({listening, POLLIN, 0});
  while (true) {
    poll(watched.data(), watched.size(), /*timeout=*/-1);
    if (closing_) return;
    for (const pollfd& entry : watched) {
      if (entry.revents != 0) Accept(entry.fd);
    }
  }
}

void Listener::Accept(int listening) {
  SocketAddress peer;
  const int connection = accept4(listening, peer.get(), &peer.size, kSocketFlags);
  if (connection < 0) {
    // After these errors the connection is still in the backlog, so pause rather than spin. Any
    // other error means that it is gone.
    if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
    WarnOfShortage(std::strerror(errno));
    return std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  // The kernel hands out the lowest free descriptor, so this number is also a count of the open
  // ones.
  if (connection >= first_spare_descriptor_) {
    close(connection);
    return WarnOfShortage(
        absl::StrCat(connection, " file descriptors are open; raise the limit, `ulimit -n`"));
  }
  on_connection_(connection, peer);
}

void Listener::WarnOfShortage(const std::string& cause) {
  constexpr double kSecondsBetweenWarnings = 60;
  if (Now() < next_warning_time_) return;
  next_warning_time_ = Now() + kSecondsBetweenWarnings;
  Log(LogLevel::kWarning, absl::StrCat("new connections are turned away: ", cause));
}

}  // namespace halfpipe
