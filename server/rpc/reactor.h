// An Exchange on a gRPC call.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/time/time.h"
#include "kernels/base/mutex.h"
#include "server/net/call_stream.h"
#include "server/net/receive_limiter.h"
#include "server/rpc/exchange.h"

namespace halfpipe {

// Every method, unary or not, is served as a bidirectional stream of raw bytes. That lets the
// server authenticate a call and start its time limit before it reads the first message, and skip
// protobuf's parsing and serializing for large tensors.
class Reactor final : public CallStream::Observer,
                      public Exchange,
                      public ReceiveLimiter::Receiver,
                      public std::enable_shared_from_this<Reactor> {
 public:
  // `limiter` and `method` outlive the call.
  Reactor(Host& host, ReceiveLimiter& limiter, CallStream& stream, const Method& method,
          uint64_t request_id, absl::Duration max_run_time);

  // Serves the call, or ends it if `refusal` is an error. The caller keeps the reactor alive until
  // gRPC has finished with it, when it calls `on_done`.
  void Open(absl::Status refusal, std::function<void()> on_done);

  const Method& method() const { return method_; }
  // The time, as in Now(), at which --max_run_time ends the call.
  double time_limit() const { return time_limit_; }
  // Ends the call for exceeding --max_run_time. If this is called again after a grace period and
  // the status has still not been sent, it resets the stream.
  void EndAsOverdue(double now);
  void NotifyHealthChanged();

  bool admitted() override;
  void Abort(absl::Status status) override;

  Caller caller() const override;
  bool has_ended() override { return handler() == nullptr; }
  void RestartClock() override;
  void StopClock() override { time_limit_ = kNever; }
  void Read() override;
  void Write(Outgoing message) override;
  void Reply(Outgoing last) override;
  void Finish(absl::Status status) override { End(std::move(status), std::nullopt); }

 private:
  struct Ending {
    absl::Status status;
    std::optional<grpc::ByteBuffer> last;  // a message to send with OK
  };

  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override;

  std::shared_ptr<Handler> handler();
  // The whole request has arrived. Returns false if Abort() came first.
  bool FinishReceiving();
  absl::Status Deliver(Handler& to, Incoming message);
  absl::StatusOr<grpc::ByteBuffer> ToBuffer(Outgoing message);
  void End(absl::Status status, std::optional<grpc::ByteBuffer> last);
  // Resets the stream. Unlike End(), it does not wait for a write that flow control has stalled.
  void CutOff(const absl::Status& status);
  bool IsPastDeadline() const;
  // Names --max_run_time if that was the deadline, and clips a long message.
  absl::Status Reworded(absl::Status status) const;
  void Record(const absl::Status& status) const;
  void SendEnding(const Ending& ending);

  Host& host_;
  ReceiveLimiter& limiter_;
  CallStream& stream_;
  const Method& method_;
  const absl::Duration max_run_time_;
  const double start_time_;
  std::atomic<double> time_limit_;
  const std::string peer_;
  const Caller caller_;  // with the client's own deadline
  ReceiveLimiter::Account account_;
  // Settles the race between Abort() and the end of the request. Once the whole request has arrived
  // the call may store tensors, so it must no longer be reported as refused.
  enum class Upload : uint8_t { kArriving, kWhole, kAborted };
  std::atomic<Upload> upload_ = Upload::kArriving;
  std::function<void()> on_done_;
  Reservation charge_;
  grpc::ByteBuffer incoming_;  // gRPC owns it while a read is in flight

  enum class State : uint8_t {
    kOpen,
    kEnded,  // End() has been called, so no new read or write starts
    kDone,   // gRPC has finished with the call, and `stream_` is gone
  };
  Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kOpen;
  std::shared_ptr<Handler> handler_ ABSL_GUARDED_BY(mutex_);  // null once the call has ended
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  // Set if the call ended during a write. It is sent when that write completes.
  std::optional<Ending> deferred_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
