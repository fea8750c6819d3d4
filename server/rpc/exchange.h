// The seam between the transport and the methods that it serves.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/rpc/message.h"
#include "server/store/programs.h"
#include "server/telemetry/metrics.h"

namespace halfpipe {

// A message of up to this size is not charged, so a full server can still list and delete tensors.
inline constexpr int64_t kFreeMessageBytes = int64_t{32} << 10;

enum class Phase : uint8_t { kLoading, kServing, kDraining };

// What all methods share.
struct Host {
  // UNAVAILABLE, with the reason, outside Phase::kServing.
  absl::Status CheckPhase() const;
  // The same, but also if no device is left for the calls that name none.
  absl::Status health() const;

  Engine& engine;
  Metrics& metrics;
  const std::string version;
  const std::string instance_id;
  const int64_t max_message_bytes;
  // Set before the phase turns to serving, and never again.
  Programs programs;
  std::atomic<Phase> phase = Phase::kLoading;
};

// One RPC. Thread-safe; no method waits, and all do nothing once it has ended. Handlers call them
// with no lock held.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual Caller caller() const = 0;
  virtual bool has_ended() = 0;
  // --max_run_time counts from the start of the call, or from the last RestartClock(). After
  // StopClock() it does not count at all.
  virtual void RestartClock() = 0;
  virtual void StopClock() = 0;
  // Asks for one more OnMessage() or OnClosed(). The first is asked for already.
  virtual void Read() = 0;
  // The next must wait for OnWritten().
  virtual void Write(Outgoing message) = 0;
  // End the call, after any write that is under way: with OK and a last message, or with `status`.
  virtual void Reply(Outgoing last) = 0;
  virtual void Finish(absl::Status status) = 0;
};

// What a method does in one RPC. Its functions may run at once on different threads, and all but
// OnMessage() with a large message on one that must not wait or compute.
class Handler : public std::enable_shared_from_this<Handler> {
 public:
  Handler(Host& host, std::shared_ptr<Exchange> exchange)
      : host_(host), exchange_(std::move(exchange)) {}
  virtual ~Handler() = default;

  // An error from these two ends the call.
  virtual absl::Status OnMessage(Incoming message) = 0;
  // The client has sent all that it will.
  virtual absl::Status OnClosed();
  virtual void OnWritten() {}
  // Host::health() has changed, or the drain has begun.
  virtual void OnHealthChanged() {}
  // Once, however the call ends, and before the client learns of it.
  virtual void OnEnded(const absl::Status& /*status*/) {}
  // Whether the call has its memory and its place, so that it must not be refused any more.
  virtual bool admitted() const { return false; }

  // Runs `work`, which goes through about `bytes`, off the network's threads. An error ends the
  // call.
  void RunAside(int64_t bytes, std::function<absl::Status()> work);

 protected:
  Host& host() const { return host_; }
  Exchange& exchange() const { return *exchange_; }

 private:
  Host& host_;
  const std::shared_ptr<Exchange> exchange_;
};

struct Method {
  enum class Access : uint8_t {
    kWork,    // needs a token, and a server that is serving
    kStatus,  // needs a token
    kHealth,
  };

  // As in "halfpipe.v1.ComputeService/Run".
  std::string name;
  Access access = Access::kWork;
  std::function<std::shared_ptr<Handler>(Host&, std::shared_ptr<Exchange>)> start;
  // Its calls may stay open for long, so each counts against the memory budget.
  bool is_charged = false;
  // Its client may send more than one message.
  bool reads_stream = false;
  // How far its request may go beyond the memory budget.
  int64_t overdraft_bytes = 0;
};

template <typename MethodHandler>
Method MethodOf(std::string name, Method::Access access = Method::Access::kWork) {
  return {std::move(name), access,
          [](Host& host, std::shared_ptr<Exchange> exchange) {
            return std::make_shared<MethodHandler>(host, std::move(exchange));
          },
          /*is_charged=*/access == Method::Access::kWork};
}

template <typename MethodHandler>
Method StreamingMethodOf(std::string name, Method::Access access = Method::Access::kWork) {
  Method method = MethodOf<MethodHandler>(std::move(name), access);
  method.reads_stream = true;
  return method;
}

// Where a method with one request and one reply finds its answer.
enum class Answered : uint8_t { kAtOnce, kAside };
using Answer = std::function<absl::StatusOr<Outgoing>(Host&, Incoming)>;
Method UnaryMethod(std::string name, Method::Access access, Answered where, Answer answer);

template <typename Question, typename Reply>
Method UnaryMethod(std::string name, Method::Access access, Answered where,
                   absl::Status (*answer)(Host&, Question&, Reply&)) {
  return UnaryMethod(std::move(name), access, where,
                     [answer](Host& host, Incoming message) -> absl::StatusOr<Outgoing> {
                       Question question;
                       Reply reply;
                       absl::Status status = message.ParseInto(question);
                       if (status.ok()) status = answer(host, question, reply);
                       if (!status.ok()) return status;
                       return Outgoing(reply);
                     });
}

}  // namespace halfpipe
