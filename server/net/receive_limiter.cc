#include "server/net/receive_limiter.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/check.h"
#include "proto/rpc.h"
#include "server/memory/byte_size.h"
#include "server/net/byte_counter.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {
namespace {

// Backlogs may take this much outside the budget, so that admitted calls go on when it is full.
constexpr int64_t kFreeBacklogBytes = 48 * kMiB;
// Headroom in gRPC's quota, for what arrives while a busy machine delays the limiter's thread.
constexpr int64_t kLateMeasurementBytes = 128 * kMiB;
// An upper bound on any sender, even over loopback.
constexpr double kFastestBytesPerSecond = 8e9;
constexpr double kShortestPeriod = 0.005;
constexpr double kLongestPeriod = 0.1;

// gRPC does not tell which Unix socket a call came through, so all of them make one connection.
constexpr const char* kUnixPeer = "unix";

// An upper bound on the size of `bytes` with the framing of HTTP/2 and TLS.
int64_t OnTheWire(int64_t bytes) { return bytes + bytes / 128 + 256; }

// From "ipv6:%5Bfe80::1%252%5D:41822" to the form of SocketAddress::ToString(), which has no zone.
std::string AddressOfPeer(absl::string_view peer) {
  if (absl::StartsWith(peer, "unix")) return kUnixPeer;
  peer.remove_prefix(peer.find(':') + 1);
  if (!absl::StrContains(peer, '%')) return std::string(peer);
  std::string address = absl::StrReplaceAll(peer, {{"%5B", "["}, {"%5D", "]"}});
  if (const size_t zone = address.find('%'); zone != std::string::npos) {
    address.erase(zone, address.rfind(']') - zone);
  }
  return address;
}

}  // namespace

struct ReceiveLimiter::Connection {
  int64_t backlog() const { return received - accounted; }
  // The connection with the most blame is shed first. A client that has stalled in the middle of a
  // message counts for up to 11 times as much as one that is still sending.
  double Blame(double now) const {
    return static_cast<double>(backlog()) * (0.1 + std::min(now - progress_time, 1.0));
  }
  void Measure(double now);

  std::unordered_map<int, ByteCounter> sockets;
  std::string peer;
  int64_t received = 0;
  int64_t accounted = 0;  // delivered or dropped
  double progress_time = 0;
  std::list<std::weak_ptr<Receiver>> receivers;  // oldest first
  int64_t cut_short = 0;  // receivers closed early since the last measurement
  int64_t uploads = 0;    // the receivers that take tensors
  bool is_watched = false;
};

void ReceiveLimiter::Connection::Measure(double now) {
  const int64_t received_before = received;
  for (auto socket = sockets.begin(); socket != sockets.end();) {
    const std::optional<int64_t> bytes = socket->second.Take();
    received += bytes.value_or(0);
    socket = bytes ? std::next(socket) : sockets.erase(socket);
  }
  if (received > received_before) progress_time = now;
  // There is no way to know how much of the backlog belonged to a call that ended early, so assume
  // an equal share for each call.
  const int64_t remaining = std::ssize(receivers);
  const int64_t before = std::max<int64_t>(remaining + std::exchange(cut_short, 0), 1);
  accounted = received - std::max<int64_t>(backlog(), 0) / before * remaining;
}

ReceiveLimiter::ReceiveLimiter(MemoryBudget& budget)
    : budget_(budget), held_bytes_(std::make_shared<std::atomic<int64_t>>(0)) {
  FitQuota(0);
  thread_ = std::thread(&ReceiveLimiter::Run, this);
}

ReceiveLimiter::~ReceiveLimiter() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyOne();
  thread_.join();
}

void ReceiveLimiter::AddConnection(int socket, const SocketAddress& peer) {
  const std::string address = peer.is_unix() ? kUnixPeer : peer.ToString();
  const MutexLock lock(mutex_);
  if (const std::shared_ptr<Connection>& closed = by_socket_[socket]) {
    closed->sockets.erase(socket);
    const auto named = by_peer_.find(closed->peer);
    if (!peer.is_unix() && named != by_peer_.end() && named->second == closed)
      by_peer_.erase(named);
  }
  std::shared_ptr<Connection>& connection = by_peer_[address];
  if (connection == nullptr || !peer.is_unix()) {
    connection = std::make_shared<Connection>(Connection{.peer = address});
  }
  connection->sockets.emplace(socket, ByteCounter(socket, peer.is_unix()));
  by_socket_[socket] = connection;
}

void ReceiveLimiter::Open(Account& account, absl::string_view peer, int64_t header_bytes,
                          bool takes_tensors, std::weak_ptr<Receiver> receiver) {
  const std::string address = AddressOfPeer(peer);
  const MutexLock lock(mutex_);
  HP_DCHECK(account.connection_ == nullptr);
  const auto found = by_peer_.find(address);
  if (found == by_peer_.end()) return;
  Connection& connection = *found->second;
  connection.accounted += OnTheWire(header_bytes);
  connection.uploads += takes_tensors ? 1 : 0;
  account.takes_tensors_ = takes_tensors;
  account.connection_ = found->second;
  account.place_ = connection.receivers.insert(connection.receivers.end(), std::move(receiver));
  if (std::exchange(connection.is_watched, true)) return;
  watched_.push_back(found->second);
  if (watched_.size() == 1) wake_.NotifyOne();
}

std::shared_ptr<const void> ReceiveLimiter::Deliver(Account& account, int64_t bytes) {
  {
    const MutexLock lock(mutex_);
    if (account.connection_) account.connection_->accounted += OnTheWire(bytes);
  }
  *held_bytes_ += bytes;
  return {nullptr, [held = held_bytes_, bytes](const void*) { *held -= bytes; }};
}

void ReceiveLimiter::Close(Account& account, bool is_complete) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Connection> connection = std::move(account.connection_);
  if (connection == nullptr) return;
  connection->receivers.erase(account.place_);
  if (account.takes_tensors_) --connection->uploads;
  HP_DCHECK(connection->uploads >= 0 && connection->uploads <= std::ssize(connection->receivers));
  if (!is_complete) ++connection->cut_short;
}

void ReceiveLimiter::Run() {
  pthread_setname_np(pthread_self(), "hp-receive");
  while (true) {
    const int64_t backlog = Relieve(Measure());
    const double period = std::clamp(FitQuota(backlog), kShortestPeriod, kLongestPeriod);
    if (!WaitForNextMeasurement(period)) return;
  }
}

bool ReceiveLimiter::WaitForNextMeasurement(double period) {
  const auto after = [](double seconds) {
    return std::chrono::steady_clock::now() +
           std::chrono::ceil<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
  };
  const MutexLock lock(mutex_);
  // Even an idle limiter wakes up, so that gRPC's quota keeps following the free budget.
  const auto idle_end = after(kLongestPeriod);
  while (!stopping_ && watched_.empty() && wake_.WaitUntil(mutex_, idle_end)) continue;
  const auto due = after(watched_.empty() ? 0 : period);
  while (!stopping_ && wake_.WaitUntil(mutex_, due)) continue;
  return !stopping_;
}

int64_t ReceiveLimiter::Measure() {
  const double now = Now();
  int64_t backlog = 0;
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<Connection>& connection : watched_) {
    connection->Measure(now);
    connection->is_watched = !connection->receivers.empty();
    backlog += connection->backlog();
  }
  std::erase_if(watched_, [](const auto& connection) { return !connection->is_watched; });
  return backlog;
}

int64_t ReceiveLimiter::Relieve(int64_t backlog) {
  while (true) {
    // Twice the backlog, because parsing a message makes a second copy.
    const int64_t needed = 2 * (backlog - kFreeBacklogBytes);
    if (needed <= budget_.free_bytes()) return backlog;
    // Anyone can send a health check without a token. So shed connections that upload no tensors
    // first, before evicting cached weights to make room.
    int64_t freed = Shed(/*spare_uploads=*/true);
    if (freed == 0 && !budget_.MakeRoom(needed)) freed = Shed(/*spare_uploads=*/false);
    if (freed == 0) return backlog;
    backlog -= freed;
  }
}

int64_t ReceiveLimiter::Shed(bool spare_uploads) {
  const double now = Now();
  const auto blame = [&](const std::shared_ptr<Connection>& connection) {
    // A small backlog may be no more than framing, or a call that is about to open.
    const bool is_spared =
        spare_uploads && (connection->uploads > 0 || connection->backlog() < kMiB);
    return is_spared ? 0 : connection->Blame(now);
  };
  MutexLock lock(mutex_);
  const auto most = std::ranges::max_element(watched_, {}, blame);
  if (most == watched_.end() || blame(*most) <= 0) return 0;
  Connection* const culprit = most->get();  // Only this thread takes it out of `watched_`.
  const int64_t backlog = culprit->backlog();
  const std::vector receivers(culprit->receivers.rbegin(), culprit->receivers.rend());
  lock.Unlock();

  std::vector<std::shared_ptr<Receiver>> victims;
  std::vector<std::shared_ptr<Receiver>> admitted;
  for (const std::weak_ptr<Receiver>& weak : receivers) {
    if (auto receiver = weak.lock())
      (receiver->admitted() ? admitted : victims).push_back(receiver);
  }
  // If all are admitted, abort only the newer half, since the older ones may be about to finish.
  if (victims.empty()) victims.assign(admitted.begin(), admitted.end() - std::ssize(admitted) / 2);
  const absl::Status status = AdviseStream(absl::ResourceExhaustedError(absl::StrCat(
      "messages that are still arriving have filled what is free of --memory_limit=",
      FormatBytes(budget_.limit_bytes()), ", and this connection has ", FormatBytes(backlog),
      " of them; send fewer at once, or send large tensors in chunks through RunStream")));
  for (const std::shared_ptr<Receiver>& victim : victims) victim->Abort(status);

  lock.Lock();
  culprit->Measure(now);
  return std::max<int64_t>(backlog - culprit->backlog(), 0);
}

double ReceiveLimiter::FitQuota(int64_t backlog) {
  // gRPC's quota is the last resort, for memory that the limiter does not see. It leaves room for
  // what can arrive before the next measurement, even if that is late.
  const int64_t allowance = kFreeBacklogBytes + budget_.free_bytes() / 2;
  quota_.Resize(std::min(backlog, allowance) + *held_bytes_ + allowance + kLateMeasurementBytes);
  return static_cast<double>(allowance) / kFastestBytesPerSecond;
}

}  // namespace halfpipe
