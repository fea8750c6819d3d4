#include "server/rpc/reactor.h"

#include <grpc/grpc.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/utf8.h"
#include "kernels/compiler/syntax/fixed_limits.h"
#include "proto/rpc.h"
#include "server/memory/byte_size.h"
#include "server/rpc/run.h"
#include "server/store/names.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

// Messages up to this size are handled on gRPC's thread. It covers a full chunk, which is copied
// into place faster than another thread could be woken.
constexpr int64_t kMostBytesInCallback = kMiB + 4 * kKiB;
constexpr int64_t kMostRequestBytesInCallback = 256 * kKiB;
// The largest request that a status or health method accepts.
constexpr int64_t kMostQuestionBytes = 4 * kKiB;
// The memory that gRPC and the server hold for an idle call.
constexpr int64_t kOpenCallBytes = 16 * kKiB;
// How long a client gets to receive the status of an overdue call, before the stream is reset.
constexpr double kGraceSeconds = 1;

double SecondsUntil(std::chrono::system_clock::time_point time) {
  return std::chrono::duration<double>(time - std::chrono::system_clock::now()).count();
}

int64_t HeaderBytes(const grpc::ServerContext& context) {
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
  // `buffer` comes first, so that it is destroyed after `slices` and holds the last references.
  // Under memory pressure, gRPC 1.51 crashes if a received slice is freed in any other way.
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

Reactor::Reactor(Host& host, ReceiveLimiter& limiter, CallStream& stream, const Method& method,
                 uint64_t request_id, absl::Duration max_run_time)
    : host_(host),
      limiter_(limiter),
      stream_(stream),
      method_(method),
      max_run_time_(max_run_time),
      start_time_(Now()),
      time_limit_(start_time_ + absl::ToDoubleSeconds(max_run_time)),
      peer_(stream.context().peer()),
      caller_{std::hash<std::string>()(peer_), request_id,
              start_time_ + SecondsUntil(stream.context().deadline())} {
  stream.Observe(*this);
  stream.context().AddTrailingMetadata(kInstanceIdKey, host.instance_id);
  stream.context().AddTrailingMetadata(kRequestIdKey, absl::StrCat(request_id));
}

void Reactor::Open(absl::Status refusal, std::function<void()> on_done) {
  on_done_ = std::move(on_done);
  limiter_.Open(account_, peer_, HeaderBytes(stream_.context()),
                refusal.ok() && method_.access == Method::Access::kWork, weak_from_this());
  // A server whose memory is full must still answer probes, and let tensors be deleted.
  if (refusal.ok() && method_.is_charged) {
    absl::StatusOr<Reservation> charge = host_.engine.budget().Reserve(kOpenCallBytes, "a call");
    refusal = charge.status();
    if (charge.ok()) charge_ = *std::move(charge);
  }
  if (!refusal.ok()) return Finish(std::move(refusal));
  std::shared_ptr<Handler> handler = method_.start(host_, shared_from_this());
  const MutexLock lock(mutex_);
  if (state_ != State::kOpen) return;
  handler_ = std::move(handler);
  stream_.Read(incoming_);
}

std::shared_ptr<Handler> Reactor::handler() {
  const MutexLock lock(mutex_);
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
  const MutexLock lock(mutex_);
  if (state_ == State::kOpen) stream_.Read(incoming_);
}

void Reactor::OnReadDone(bool ok) {
  const std::shared_ptr<Handler> current = handler();
  if (current == nullptr) return;
  if (!ok && stream_.IsCancelled()) return OnCancel();
  if (!ok) {
    if (!FinishReceiving()) return;
    absl::Status status = current->OnClosed();
    if (status.ok()) return;
    // The read may have failed for an expired deadline that gRPC has not reported yet.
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
    // An admitted call must not fail midway for lack of memory, so a normal chunk is parsed without
    // a reservation. That is bounded: the call holds one chunk at a time, within gRPC's resource
    // quota.
    message.ChargeParsingTo(budget, /*free_bytes=*/2 * bytes + kFreeMessageBytes);
  } else if (bytes > kFreeMessageBytes) {
    HP_ASSIGN_OR_RETURN(Reservation charge,
                        budget.Reserve(bytes, "the message", method_.overdraft_bytes));
    message.Attach(std::make_shared<Reservation>(std::move(charge)));
    message.ChargeParsingTo(budget, /*free_bytes=*/0, method_.overdraft_bytes);
  }
  // A chunk is only copied, but a request of that size may take many milliseconds to parse and
  // bind.
  if (bytes <= (to.admitted() ? kMostBytesInCallback : kMostRequestBytesInCallback))
    return to.OnMessage(std::move(message));
  to.RunAside(bytes, [&to, message = std::move(message)]() mutable {
    return to.OnMessage(std::move(message));
  });
  return absl::OkStatus();
}

absl::StatusOr<grpc::ByteBuffer> Reactor::ToBuffer(Outgoing message) {
  HP_RETURN_IF_ERROR(CheckReplySize(host_, message.size()));
  // Flow control keeps the message in memory for as long as the client does not read, so it counts
  // against the budget.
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
    const MutexLock lock(mutex_);
    if (state_ != State::kOpen) return;
    HP_DCHECK(!writing_);
    writing_ = true;
  }
  stream_.Write(*buffer);
}

void Reactor::OnWriteDone(bool ok) {
  MutexLock lock(mutex_);
  HP_DCHECK(writing_);
  writing_ = false;
  const std::optional<Ending> ending = std::exchange(deferred_, std::nullopt);
  const std::shared_ptr<Handler> current = handler_;
  lock.Unlock();
  if (ending) return SendEnding(*ending);
  if (!ok) return OnCancel();
  if (current != nullptr) current->OnWritten();
}

void Reactor::Reply(Outgoing last) {
  absl::StatusOr<grpc::ByteBuffer> buffer = ToBuffer(std::move(last));
  if (!buffer.ok()) return Finish(buffer.status());
  End(absl::OkStatus(), *std::move(buffer));
}

bool Reactor::IsPastDeadline() const {
  // The client's deadline timer fires a little before the server's.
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
  MutexLock lock(mutex_);
  const bool is_stalled = writing_;
  lock.Unlock();
  if (is_stalled) CutOff(status);
}

void Reactor::CutOff(const absl::Status& status) {
  const MutexLock lock(mutex_);
  if (state_ == State::kDone) return;
  grpc_call_cancel_with_status(stream_.context().c_call(),
                               static_cast<grpc_status_code>(status.code()),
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
  MutexLock lock(mutex_);
  if (state_ != State::kOpen) return;
  state_ = State::kEnded;
  std::shared_ptr<Handler> ended_handler = std::move(handler_);
  lock.Unlock();
  limiter_.Close(account_, /*is_complete=*/false);
  status = Reworded(std::move(status));
  if (ended_handler != nullptr) ended_handler->OnEnded(status);
  ended_handler.reset();
  charge_ = {};
  Record(status);
  if (absl::IsResourceExhausted(status)) {
    stream_.context().AddTrailingMetadata(kTryStreamKey, TryStreamValue(status));
  }
  Ending ending{std::move(status), std::move(last)};

  lock.Lock();
  // Restart a stopped clock, or a client that never reads the status would keep the call open for
  // ever.
  if (time_limit_ == kNever) RestartClock();
  if (writing_) {
    deferred_ = std::move(ending);
    return;
  }
  lock.Unlock();
  SendEnding(ending);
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

void Reactor::SendEnding(const Ending& ending) {
  HP_DCHECK(!ending.last || ending.status.ok());
  if (ending.last) return stream_.FinishWith(*ending.last);
  stream_.Finish(ToGrpc(ending.status));
}

void Reactor::OnDone() {
  const auto self = shared_from_this();
  {
    const MutexLock lock(mutex_);
    HP_DCHECK(state_ == State::kEnded && !writing_);
    state_ = State::kDone;
  }
  std::exchange(on_done_, nullptr)();
}

}  // namespace halfpipe
