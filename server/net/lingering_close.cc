#include "server/net/lingering_close.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "kernels/base/mutex.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {
namespace {

struct Lingering {
  Mutex mutex;
  bool is_on ABSL_GUARDED_BY(mutex) = false;
  std::vector<pollfd> sockets ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since gRPC's threads outlive the server.
Lingering& LingeringState() {
  static auto* const state = new Lingering;
  return *state;
}

// While lingering is on, duplicates `socket` so that it outlives gRPC's close(). Returns whether it
// did.
bool Linger(int socket) {
  Lingering& state = LingeringState();
  const MutexLock lock(state.mutex);
  const int duplicate = state.is_on ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
  if (duplicate >= 0) state.sockets.push_back({duplicate, POLLIN, 0});
  return duplicate >= 0;
}

// Discards what the client has sent. If the client has closed its end, closes ours and returns
// true.
bool CloseIfDone(const pollfd& socket) {
  if (socket.revents == 0) return false;
  std::array<char, 4096> discarded{};
  const ssize_t bytes = recv(socket.fd, discarded.data(), discarded.size(), MSG_DONTWAIT);
  if (bytes > 0 || (bytes < 0 && errno == EAGAIN)) return false;
  close(socket.fd);
  return true;
}

void SetLingering(bool is_on) {
  Lingering& state = LingeringState();
  const MutexLock lock(state.mutex);
  state.is_on = is_on;
}

std::vector<pollfd> TakeLingeringSockets() {
  Lingering& state = LingeringState();
  const MutexLock lock(state.mutex);
  return std::exchange(state.sockets, {});
}

}  // namespace

void StartLingering() { SetLingering(true); }

void StopLingering() { SetLingering(false); }

void CloseLingeringSockets() {
  constexpr double kMostSeconds = 5;
  constexpr int kMostSilentMilliseconds = 2000;
  std::vector<pollfd> sockets = TakeLingeringSockets();
  const double end = Now() + kMostSeconds;
  while (!sockets.empty() && Now() < end &&
         poll(sockets.data(), sockets.size(), kMostSilentMilliseconds) > 0) {
    std::erase_if(sockets, CloseIfDone);
  }
  for (const pollfd& socket : sockets) close(socket.fd);
}

}  // namespace halfpipe

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved.
extern "C" int shutdown(int socket, int how) noexcept {
  if (how == SHUT_RDWR && halfpipe::Linger(socket)) how = SHUT_WR;
  return static_cast<int>(syscall(SYS_shutdown, socket, how));
}
