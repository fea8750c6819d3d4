// The interface between the gRPC transport (Exchange) and the methods that it serves (Handler).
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
#include "server/programs/programs.h"
#include "server/rpc/message.h"
#include "server/telemetry/metrics.h"

namespace halfpipe {

// A message of up to this size does not count against the memory budget, so that a full server can
// still list and delete tensors.
inline constexpr int64_t kFreeMessageBytes = int64_t{32} << 10;

enum class Phase : uint8_t { kLoading, kServing, kDraining };

// The state of the server that all methods share.
struct Host {
  // UNAVAILABLE, with the reason, outside Phase::kServing.
  absl::Status CheckPhase() const;
  // Like CheckPhase(), but also an error if no healthy device is left for calls that name no
  // device.
  absl::Status health() const;

  Engine& engine;
  Metrics& metrics;
  const std::string version;
  const std::string instance_id;
  const int64_t max_message_bytes;
  const bool is_durable;
  Programs programs;
  std::atomic<Phase> phase = Phase::kLoading;
};

// A handler's view of its RPC. Thread-safe. No method blocks, and all do nothing once the call has
// ended. Call them with no lock held, because they may call back into the handler.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual Caller caller() const = 0;
  virtual bool has_ended() = 0;
  // --max_run_time counts from the start of the call, or from the last RestartClock(). After
  // StopClock() it does not count at all.
  virtual void RestartClock() = 0;
  virtual void StopClock() = 0;
  // Starts one read, which ends in OnMessage() or OnClosed(). The first read starts by itself.
  virtual void Read() = 0;
  // Only one write may be in flight: wait for OnWritten() before the next.
  virtual void Write(Outgoing message) = 0;
  // Both end the call once any write in flight completes: Reply() with OK and a last message, and
  // Finish() with `status`.
  virtual void Reply(Outgoing last) = 0;
  virtual void Finish(absl::Status status) = 0;
};

// The logic of a method, with one instance for each RPC. Its functions may run concurrently. They
// run on gRPC's threads or on compute workers, so they must not block or compute at length; only a
// large message reaches OnMessage() through RunAside().
class Handler : public std::enable_shared_from_this<Handler> {
 public:
  Handler(Host& host, std::shared_ptr<Exchange> exchange)
      : host_(host), exchange_(std::move(exchange)) {}
  virtual ~Handler() = default;

  // An error from these two ends the call.
  virtual absl::Status OnMessage(Incoming message) = 0;
  // The client has half-closed the stream.
  virtual absl::Status OnClosed();
  virtual void OnWritten() {}
  // Host::health() has changed, or the drain has begun.
  virtual void OnHealthChanged() {}
  // Called once, however the call ends, and before the status is sent to the client.
  virtual void OnEnded(const absl::Status& /*status*/) {}
  // Whether the call has passed admission, and so has its memory and its place in the queue. Load
  // shedding spares such a call where it can.
  virtual bool admitted() const { return false; }

  // Runs `work` on a background thread, so that it does not block gRPC's threads. `bytes` is about
  // how much data it will process. An error ends the call.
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
    kHealth,  // open to anyone
  };

  // As in "halfpipe.v1.ComputeService/Run".
  std::string name;
  Access access = Access::kWork;
  std::function<std::shared_ptr<Handler>(Host&, std::shared_ptr<Exchange>)> start;
  // Whether each open call counts against the memory budget. Set for calls that may stay open for
  // long.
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

// Whether a unary method runs at once on gRPC's thread, or through Handler::RunAside().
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
