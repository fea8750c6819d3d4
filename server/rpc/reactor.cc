#include "server/rpc/reactor.h"

#include <grpc/grpc.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/fixed_limits.h"
#include "proto/rpc.h"
#include "server/memory/byte_size.h"
#include "server/rpc/run.h"
#include "server/store/names.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

// A whole chunk is copied into place faster than another thread could be woken to do it.
constexpr int64_t kMostBytesInCallback = kMiB + 4 * kKiB;
// Of a request to a method that does no work.
constexpr int64_t kMostQuestionBytes = 4 * kKiB;
// What gRPC and the server keep for a call that does nothing.
constexpr int64_t kOpenCallBytes = 16 * kKiB;
// How long a client has to take the status of a call that ran out of time.
constexpr double kGraceSeconds = 1;

double SecondsUntil(std::chrono::system_clock::time_point time) {
  return std::chrono::duration<double>(time - std::chrono::system_clock::now()).count();
}

int64_t HeaderBytes(const grpc::GenericCallbackServerContext& context) {
  constexpr size_t kBytesOfGrpcsOwn = 512;
  size_t bytes = kBytesOfGrpcsOwn;
  for (const auto& [key, value] : context.client_metadata()) bytes += key.size() + value.size();
  return static_cast<int64_t>(bytes);
}

template <typename Owner>
grpc::Slice SliceOwning(Owner* owner, void* bytes, size_t size) {
  return {bytes, size, [](void* kept) { delete static_cast<Owner*>(kept); }, owner};
}

grpc::Slice ToSlice(Outgoing::Part part, std::shared_ptr<const Reservation> charge) {
  if (auto* const tensor = std::get_if<Tensor>(&part)) {
    auto* const owner = new Tensor(std::move(*tensor));
    return SliceOwning(owner, owner->mutable_data(), owner->bytes());
  }
  auto* const owner = new std::pair(std::move(charge), std::get<std::string>(std::move(part)));
  return SliceOwning(owner, owner->second.data(), owner->second.size());
}

Incoming TakeMessage(grpc::ByteBuffer& buffer) {
  // The buffer must be the last to let go. Under memory pressure, gRPC 1.51 crashes if a received
  // slice is freed in any other way.
  struct Owner {
    grpc::ByteBuffer buffer;
    std::vector<grpc::Slice> slices;
  };
  auto owner = std::make_shared<Owner>();
  owner->buffer.Swap(&buffer);
  (void)owner->buffer.Dump(&owner->slices);  // fails only for a buffer that no read has filled
  std::vector<absl::string_view> parts;
  parts.reserve(owner->slices.size());
  for (const grpc::Slice& slice : owner->slices) {
    parts.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  return {std::move(parts), std::move(owner)};
}

}  // namespace

Reactor::Reactor(Host& host, ReceiveLimiter& limiter, grpc::GenericCallbackServerContext& context,
                 const Method& method, uint64_t request_id, absl::Duration max_run_time)
    : host_(host),
      limiter_(limiter),
      context_(context),
      method_(method),
      max_run_time_(max_run_time),
      start_time_(Now()),
      time_limit_(start_time_ + absl::ToDoubleSeconds(max_run_time)),
      peer_(context.peer()),
      caller_{std::hash<std::string>()(peer_), request_id,
              start_time_ + SecondsUntil(context.deadline())} {
  context.AddTrailingMetadata(kInstanceIdKey, host.instance_id);
  context.AddTrailingMetadata(kRequestIdKey, absl::StrCat(request_id));
}

void Reactor::Open(absl::Status refusal, std::function<void()> on_done) {
  on_done_ = std::move(on_done);
  limiter_.Open(account_, peer_, HeaderBytes(context_),
                refusal.ok() && method_.access == Method::Access::kWork, weak_from_this());
  // A server whose memory is full must still answer probes, and let tensors be deleted.
  if (refusal.ok() && method_.is_charged) {
    absl::StatusOr<Reservation> charge = host_.engine.budget().Reserve(kOpenCallBytes, "a call");
    refusal = charge.status();
    if (charge.ok()) charge_ = *std::move(charge);
  }
  if (!refusal.ok()) return Finish(std::move(refusal));
  std::shared_ptr<Handler> handler = method_.start(host_, shared_from_this());
  const std::lock_guard lock(mutex_);
  if (ended_) return;
  handler_ = std::move(handler);
  StartRead(&incoming_);
}

std::shared_ptr<Handler> Reactor::handler() {
  const std::lock_guard lock(mutex_);
  return handler_;
}

Caller Reactor::caller() const {
  Caller caller = caller_;
  caller.deadline = std::min(caller.deadline, time_limit());
  return caller;
}

bool Reactor::admitted() {
  const std::shared_ptr<Handler> current = handler();
  return current != nullptr && current->admitted();
}

void Reactor::RestartClock() { time_limit_ = Now() + absl::ToDoubleSeconds(max_run_time_); }

void Reactor::NotifyHealthChanged() {
  if (const auto current = handler()) current->OnHealthChanged();
}

void Reactor::Read() {
  // gRPC runs no reaction from within a call to it, so the lock may be held.
  const std::lock_guard lock(mutex_);
  if (!ended_) StartRead(&incoming_);
}

void Reactor::OnReadDone(bool ok) {
  const std::shared_ptr<Handler> current = handler();
  if (current == nullptr) return;
  // A cancelled upload and a finished one both come here.
  if (!ok && context_.IsCancelled()) return OnCancel();
  if (!ok) {
    if (!FinishReceiving()) return;
    absl::Status status = current->OnClosed();
    if (status.ok()) return;
    // gRPC may tell of the cancellation only after the read.
    return IsPastDeadline() ? OnCancel() : Finish(std::move(status));
  }
  if (absl::Status status = Deliver(*current, TakeMessage(incoming_)); !status.ok()) {
    Finish(std::move(status));
  }
}

bool Reactor::FinishReceiving() {
  limiter_.Close(account_, /*is_complete=*/true);
  Upload before = Upload::kArriving;
  upload_.compare_exchange_strong(before, Upload::kWhole);
  return before != Upload::kAborted;
}

absl::Status Reactor::Deliver(Handler& to, Incoming message) {
  const int64_t bytes = message.size();
  host_.metrics.CountReceived(bytes);
  message.Attach(limiter_.Deliver(account_, bytes));
  if (!method_.reads_stream && !FinishReceiving()) return absl::OkStatus();
  if (method_.access != Method::Access::kWork && bytes > kMostQuestionBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the message has ", FormatBytes(bytes),
                                                     ", but this method takes at most ",
                                                     FormatBytes(kMostQuestionBytes)));
  }
  MemoryBudget& budget = host_.engine.budget();
  if (to.admitted()) {
    // It is not refused halfway for an honest chunk. It has one at a time, in gRPC's quota.
    message.ChargeParsingTo(budget, /*free_bytes=*/2 * bytes + kFreeMessageBytes);
  } else if (bytes > kFreeMessageBytes) {
    HP_ASSIGN_OR_RETURN(Reservation charge,
                        budget.Reserve(bytes, "the message", method_.overdraft_bytes));
    message.Attach(std::make_shared<Reservation>(std::move(charge)));
    message.ChargeParsingTo(budget, /*free_bytes=*/0, method_.overdraft_bytes);
  }
  if (bytes <= kMostBytesInCallback) return to.OnMessage(std::move(message));
  to.RunAside(bytes, [&to, message = std::move(message)]() mutable {
    return to.OnMessage(std::move(message));
  });
  return absl::OkStatus();
}

absl::StatusOr<grpc::ByteBuffer> Reactor::ToBuffer(Outgoing message) {
  HP_RETURN_IF_ERROR(CheckReplySize(host_, message.size(), ""));
  // A client that does not read leaves the message here for as long as it likes.
  if (!message.charge() && message.own_bytes() > kFreeMessageBytes) {
    HP_ASSIGN_OR_RETURN(Reservation charge,
                        host_.engine.budget().Reserve(message.own_bytes(), "the reply"));
    message.charge() = std::make_shared<Reservation>(std::move(charge));
  }
  host_.metrics.CountSent(message.size());
  std::vector<grpc::Slice> slices;
  slices.reserve(message.parts().size());
  for (Outgoing::Part& part : message.parts())
    slices.push_back(ToSlice(std::move(part), message.charge()));
  return grpc::ByteBuffer(slices.data(), slices.size());
}

void Reactor::Write(Outgoing message) {
  absl::StatusOr<grpc::ByteBuffer> buffer = ToBuffer(std::move(message));
  if (!buffer.ok()) return Finish(buffer.status());
  {
    const std::lock_guard lock(mutex_);
    if (ended_) return;
    writing_ = true;
  }
  outgoing_.Swap(&*buffer);
  StartWrite(&outgoing_);
}

void Reactor::OnWriteDone(bool ok) {
  outgoing_.Clear();
  std::unique_lock lock(mutex_);
  writing_ = false;
  const bool status_waits = status_.has_value();
  const std::shared_ptr<Handler> current = handler_;
  lock.unlock();
  if (status_waits) return SendStatus();
  if (!ok) return OnCancel();
  if (current != nullptr) current->OnWritten();
}

void Reactor::Reply(Outgoing last) {
  absl::StatusOr<grpc::ByteBuffer> buffer = ToBuffer(std::move(last));
  if (!buffer.ok()) return Finish(buffer.status());
  End(absl::OkStatus(), *std::move(buffer));
}

bool Reactor::IsPastDeadline() const {
  // The client's own timer runs a little ahead of this one.
  constexpr double kClockSlack = 0.005;
  return Now() + kClockSlack >= caller().deadline;
}

void Reactor::OnCancel() {
  Finish(IsPastDeadline()
             ? absl::DeadlineExceededError("the call's deadline has passed")
             : absl::CancelledError(
                   "the call was cancelled, lost its connection or sent too large a message"));
}

void Reactor::EndAsOverdue(double now) {
  const absl::Status status = Reworded(absl::DeadlineExceededError(""));
  Finish(status);
  if (now >= time_limit_ + kGraceSeconds) CutOff(status);
}

void Reactor::Abort(absl::Status status) {
  Upload before = Upload::kArriving;
  if (!upload_.compare_exchange_strong(before, Upload::kAborted)) return;
  Finish(status);
  std::unique_lock lock(mutex_);
  const bool is_stalled = writing_;
  lock.unlock();
  if (is_stalled) CutOff(status);
}

void Reactor::CutOff(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (done_) return;
  grpc_call_cancel_with_status(context_.c_call(), static_cast<grpc_status_code>(status.code()),
                               std::string(status.message()).c_str(), nullptr);
}

absl::Status Reactor::Reworded(absl::Status status) const {
  if (absl::IsDeadlineExceeded(status) && Now() >= time_limit_) {
    return absl::DeadlineExceededError(absl::StrCat("the call has outlasted --max_run_time=",
                                                    absl::FormatDuration(max_run_time_)));
  }
  if (status.message().size() <= language::kMaxMessageBytes) return status;
  return {status.code(), ClipUtf8(status.message(), language::kMaxMessageBytes)};
}

void Reactor::End(absl::Status status, std::optional<grpc::ByteBuffer> last) {
  const auto self = shared_from_this();
  std::unique_lock lock(mutex_);
  if (std::exchange(ended_, true)) return;
  std::shared_ptr<Handler> ended_handler = std::move(handler_);
  lock.unlock();
  limiter_.Close(account_, /*is_complete=*/false);
  status = Reworded(std::move(status));
  if (ended_handler != nullptr) ended_handler->OnEnded(status);
  ended_handler.reset();
  charge_ = {};
  Record(status);

  lock.lock();
  // A call whose clock was stopped must not wait for ever for its client to take the status.
  if (time_limit_ == kNever) RestartClock();
  status_ = std::move(status);
  last_ = std::move(last);
  if (writing_) return;
  lock.unlock();
  SendStatus();
}

void Reactor::Record(const absl::Status& status) const {
  host_.metrics.CountRequest(method_.name, status.code());
  const bool is_fault = absl::IsInternal(status) || absl::IsDataLoss(status);
  const bool is_routine = status.ok() || method_.access == Method::Access::kHealth;
  const LogLevel level =
      is_fault ? LogLevel::kError : (is_routine ? LogLevel::kDebug : LogLevel::kInfo);
  if (!ShouldLog(level)) return;
  LogOutcome(
      level, caller_.request_id,
      absl::StrFormat("method=%s peer=%s seconds=%.6f", method_.name, peer_, Now() - start_time_),
      status);
}

void Reactor::SendStatus() {
  if (last_) return StartWriteAndFinish(&*last_, {}, grpc::Status::OK);
  grpc::ServerGenericBidiReactor::Finish(ToGrpc(*status_));
}

void Reactor::OnDone() {
  const auto self = shared_from_this();
  {
    const std::lock_guard lock(mutex_);
    done_ = true;
  }
  last_.reset();
  std::exchange(on_done_, nullptr)();
}

}  // namespace halfpipe
