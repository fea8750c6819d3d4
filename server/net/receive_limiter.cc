#include "server/net/receive_limiter.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "server/memory/byte_size.h"
#include "server/net/byte_counter.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {
namespace {

// Backlogs may take this much outside the budget, so that admitted calls go on when it is full.
constexpr int64_t kFreeBacklogBytes = 48 * kMiB;
// What may arrive while a busy machine keeps the limiter's thread from running.
constexpr int64_t kLateMeasurementBytes = 128 * kMiB;
// More than loopback carries.
constexpr double kFastestBytesPerSecond = 8e9;
constexpr double kShortestPeriod = 0.005;
constexpr double kLongestPeriod = 0.1;

// gRPC does not tell which Unix socket a call came through, so all of them make one connection.
constexpr const char* kUnixPeer = "unix";

// More than `bytes` take with the framing of HTTP/2 and TLS.
int64_t OnTheWire(int64_t bytes) { return bytes + bytes / 128 + 256; }

// From "ipv6:%5Bfe80::1%252%5D:41822" to the form of SocketAddress::ToString(), which has no zone.
std::string AddressOfPeer(absl::string_view peer) {
  if (absl::StartsWith(peer, "unix")) return kUnixPeer;
  std::string address =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
  if (const size_t zone = address.find('%'); zone != std::string::npos) {
    address.erase(zone, address.rfind(']') - zone);
  }
  return address;
}

}  // namespace

struct ReceiveLimiter::Connection {
  int64_t backlog() const { return received - accounted; }
  // A client that has stopped in the middle of a message pays before one that is still sending.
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
  int64_t cut_short = 0;                         // receivers, since the last measurement
  int64_t uploads = 0;                           // the receivers that take tensors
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
  // Nothing tells how much a call that ended early had received, so each takes an equal part away.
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
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void ReceiveLimiter::AddConnection(int socket, const SocketAddress& peer) {
  const std::string address = peer.is_unix() ? kUnixPeer : peer.ToString();
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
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
  if (watched_.size() == 1) wake_.notify_one();
}

std::shared_ptr<const void> ReceiveLimiter::Deliver(Account& account, int64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    if (account.connection_) account.connection_->accounted += OnTheWire(bytes);
  }
  *held_bytes_ += bytes;
  return {nullptr, [held = held_bytes_, bytes](const void*) { *held -= bytes; }};
}

void ReceiveLimiter::Close(Account& account, bool is_complete) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Connection> connection = std::move(account.connection_);
  if (connection == nullptr) return;
  connection->receivers.erase(account.place_);
  if (account.takes_tensors_) --connection->uploads;
  if (!is_complete) ++connection->cut_short;
}

void ReceiveLimiter::Run() {
  pthread_setname_np(pthread_self(), "hp-receive");
  using Seconds = std::chrono::duration<double>;
  std::unique_lock lock(mutex_, std::defer_lock);
  while (true) {
    const int64_t backlog = Relieve(Measure());
    const double period = std::clamp(FitQuota(backlog), kShortestPeriod, kLongestPeriod);
    lock.lock();
    // The quota follows the budget even while nobody sends.
    wake_.wait_for(lock, Seconds(kLongestPeriod), [&] { return stopping_ || !watched_.empty(); });
    if (wake_.wait_for(lock, Seconds(watched_.empty() ? 0 : period), [&] { return stopping_; })) {
      return;
    }
    lock.unlock();
  }
}

int64_t ReceiveLimiter::Measure() {
  const double now = Now();
  int64_t backlog = 0;
  const std::lock_guard lock(mutex_);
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
    // Parsing a message takes as much again.
    const int64_t needed = 2 * (backlog - kFreeBacklogBytes);
    if (needed <= budget_.free_bytes()) return backlog;
    // Health checks need no token, so their senders pay before anybody's weights are evicted.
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
  std::unique_lock lock(mutex_);
  const auto most = std::ranges::max_element(watched_, {}, blame);
  if (most == watched_.end() || blame(*most) <= 0) return 0;
  Connection* const culprit = most->get();  // Only this thread takes it out of `watched_`.
  const int64_t backlog = culprit->backlog();
  const std::vector receivers(culprit->receivers.rbegin(), culprit->receivers.rend());
  lock.unlock();

  std::vector<std::shared_ptr<Receiver>> victims;
  std::vector<std::shared_ptr<Receiver>> admitted;
  for (const std::weak_ptr<Receiver>& weak : receivers) {
    if (auto receiver = weak.lock())
      (receiver->admitted() ? admitted : victims).push_back(receiver);
  }
  // The younger half, since the others may be about to finish.
  if (victims.empty()) victims.assign(admitted.begin(), admitted.end() - std::ssize(admitted) / 2);
  const absl::Status status = absl::ResourceExhaustedError(absl::StrCat(
      "messages that are still arriving have filled what is free of --memory_limit=",
      FormatBytes(budget_.limit_bytes()), ", and this connection has ", FormatBytes(backlog),
      " of them; send fewer at once, or send large tensors in chunks through RunStream"));
  for (const std::shared_ptr<Receiver>& victim : victims) victim->Abort(status);

  lock.lock();
  culprit->Measure(now);
  return std::max<int64_t>(backlog - culprit->backlog(), 0);
}

double ReceiveLimiter::FitQuota(int64_t backlog) {
  // The quota is the last resort, for what is not measured. It leaves room for what can arrive
  // before the next measurement, even if that is late.
  const int64_t allowance = kFreeBacklogBytes + budget_.free_bytes() / 2;
  quota_.Resize(std::min(backlog, allowance) + *held_bytes_ + allowance + kLateMeasurementBytes);
  return static_cast<double>(allowance) / kFastestBytesPerSecond;
}

}  // namespace halfpipe
