// An Exchange on gRPC's callback API.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/time/time.h"
#include "server/net/receive_limiter.h"
#include "server/rpc/exchange.h"

namespace halfpipe {

// Every method is served as a stream of bytes. So a call is checked, and its time runs, before its
// first message is read, and no message is parsed or serialized that need not be.
class Reactor final : public grpc::ServerGenericBidiReactor,
                      public Exchange,
                      public ReceiveLimiter::Receiver,
                      public std::enable_shared_from_this<Reactor> {
 public:
  // `limiter` and `method` outlive the call.
  Reactor(Host& host, ReceiveLimiter& limiter, grpc::GenericCallbackServerContext& context,
          const Method& method, uint64_t request_id, absl::Duration max_run_time);

  // Serves the call, or ends it if `refusal` is an error. The caller keeps the reactor alive until
  // gRPC has finished with it, when it calls `on_done`.
  void Open(absl::Status refusal, std::function<void()> on_done);

  const Method& method() const { return method_; }
  // When --max_run_time ends it.
  double time_limit() const { return time_limit_; }
  // Ends it as too long. A later call also gives up on a client that does not take the status.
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
  // Ends the call without waiting for a write that its client does not take.
  void CutOff(const absl::Status& status);
  bool IsPastDeadline() const;
  absl::Status Reworded(absl::Status status) const;
  void Record(const absl::Status& status) const;
  void SendStatus();

  Host& host_;
  ReceiveLimiter& limiter_;
  grpc::GenericCallbackServerContext& context_;
  const Method& method_;
  const absl::Duration max_run_time_;
  const double start_time_;
  std::atomic<double> time_limit_;
  const std::string peer_;
  const Caller caller_;  // with the client's own deadline
  ReceiveLimiter::Account account_;
  // A call with its whole request may store, and must then not be reported as refused.
  enum class Upload : uint8_t { kArriving, kWhole, kAborted };
  std::atomic<Upload> upload_ = Upload::kArriving;
  std::function<void()> on_done_;
  Reservation charge_;
  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer outgoing_;

  std::mutex mutex_;
  std::shared_ptr<Handler> handler_;  // null once the call has ended
  bool ended_ = false;
  bool writing_ = false;
  bool done_ = false;
  // How the call ends, once its handler has been told.
  std::optional<absl::Status> status_;
  std::optional<grpc::ByteBuffer> last_;
};

}  // namespace halfpipe
