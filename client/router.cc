#include "client/router.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/random/random.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/address.h"
#include "halfpipe/client.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::string_view kRestartPayload = "halfpipe/restart";
constexpr absl::string_view kRequestIdPayload = "halfpipe/request-id";

// Exponential backoff, with jitter so that the clients of a restarted server do not all retry at
// once.
class Backoff {
 public:
  Backoff(absl::Duration patience, absl::Time deadline)
      : patience_(patience), deadline_(deadline) {}

  // Whether the retry budget, `patience`, is spent. It counts from the first call of this method.
  bool Exhausted() {
    const absl::Time now = absl::Now();
    deadline_ = std::min(deadline_, now + patience_);
    return now >= deadline_;
  }

  absl::Time NextTime() {
    absl::InsecureBitGen random;
    const absl::Duration pause = pause_ * absl::Uniform(random, 0.5, 1.0);
    pause_ = std::min(pause_ * 2, absl::Seconds(1));
    return std::min(absl::Now() + pause, deadline_);
  }

 private:
  absl::Duration patience_;
  absl::Time deadline_;
  absl::Duration pause_ = absl::Milliseconds(20);
};

// The SDK cancels a call only when a callback fails, and then reports the callback's error. So
// CANCELLED comes from a server that is shutting down.
bool IsAway(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

// Adds the request id to an error. For a lost connection or a deadline it also adds the address,
// and a warning if the call may have changed resident tensors.
absl::Status Explained(const absl::Status& status, const Attempt& attempt, bool changes) {
  if (status.ok()) return status;
  absl::Status result = status;
  if (!attempt.is_last && (IsAway(status) || absl::IsDeadlineExceeded(status))) {
    result = {status.code(),
              absl::StrCat(attempt.replica.connection.address(), ": ", status.message(),
                           changes ? "; the call may or may not have taken effect" : "")};
  }
  if (!attempt.envelope.request_id.empty()) {
    result.SetPayload(kRequestIdPayload, absl::Cord(attempt.envelope.request_id));
  }
  return result;
}

}  // namespace

bool IsRestart(const absl::Status& status) {
  return status.GetPayload(kRestartPayload).has_value();
}

std::string RequestIdOf(const absl::Status& status) {
  return std::string(status.GetPayload(kRequestIdPayload).value_or(absl::Cord()));
}

absl::StatusOr<std::shared_ptr<Router>> Router::Create(const ClientOptions& options) {
  if (options.chunk_bytes < SizeOf(DType::kI64) || options.chunk_bytes > (1 << 30)) {
    return absl::InvalidArgumentError("chunk_bytes must be from 8 bytes to 1 GiB");
  }
  std::shared_ptr<Router> router(new Router(options));
  HP_ASSIGN_OR_RETURN(router->security_, ChannelSecurity::Open(options));
  HP_RETURN_IF_ERROR(router->tokens_.Load());
  return router;
}

absl::StatusOr<std::shared_ptr<Router>> Router::ToServer(const std::string& address,
                                                         const ClientOptions& options) {
  HP_RETURN_IF_ERROR(CheckAddress(address));
  HP_ASSIGN_OR_RETURN(std::shared_ptr<Router> router, Create(options));
  router->server_ = std::make_shared<Replica>(address, "", router->security_);
  return router;
}

absl::StatusOr<std::shared_ptr<Router>> Router::ToReplicas(std::vector<std::string> addresses,
                                                           const ClientOptions& options) {
  HP_ASSIGN_OR_RETURN(std::shared_ptr<Router> router, Create(options));
  HP_ASSIGN_OR_RETURN(router->replicas_,
                      ReplicaSet::Create(std::move(addresses), router->security_));
  return router;
}

absl::Status Router::Call(Effect effect, absl::Time deadline,
                          absl::FunctionRef<absl::Status(Attempt&)> call) {
  HP_DCHECK((server_ == nullptr) != (replicas_ == nullptr));
  if (replicas_ && effect >= Effect::kUploads) {
    return absl::FailedPreconditionError(
        "a client of replicas cannot store or delete, since only one of them would change; "
        "use Weights, or Connect() to one server");
  }
  Backoff backoff(options_.retry_for, deadline);
  Clock::time_point round_start = Clock::now();
  bool token_renewed = false;
  while (true) {
    const std::shared_ptr<Replica> replica = replicas_ ? replicas_->Pick() : server_;
    Attempt attempt{*replica, {.deadline = deadline, .token = tokens_.Current()}};
    if (effect != Effect::kInspects) attempt.envelope.required_instance = Instance();
    // A call that cannot be retried must not waste its one attempt on a channel that is down, so
    // health checks are retried in its place until the server answers.
    const bool probe = effect == Effect::kChanges && !replica->connection.Connected();
    absl::Status status = [&] {
      ++replica->calls_in_flight;
      const absl::Cleanup count = [&] { --replica->calls_in_flight; };
      return Review(attempt,
                    probe ? replica->connection.CheckHealth(attempt.envelope) : call(attempt));
    }();
    if (status.ok() && probe) continue;
    if (status.ok()) return status;

    const bool changes = effect == Effect::kChanges && !probe;
    if (attempt.is_last) return Explained(status, attempt, changes);
    // A server checks the token before it does anything, so any call may be sent again.
    if (absl::IsUnauthenticated(status)) {
      const std::string& sent = attempt.envelope.token;
      if (!std::exchange(token_renewed, true) && tokens_.HasOtherThan(sent)) continue;
      status = absl::UnauthenticatedError(
          absl::StrCat(status.message(), " (", tokens_.Advice(sent), ")"));
    }
    if (!IsAway(status) || changes) return Explained(status, attempt, changes);

    replica->failed_at = Clock::now();
    if (backoff.Exhausted()) return Explained(status, attempt, changes);
    if (replicas_ && replicas_->AnyUntriedSince(round_start)) continue;
    replica->connection.PauseUntil(backoff.NextTime());
    round_start = Clock::now();
  }
}

void Router::FitChunksTo(int64_t max_message_bytes) {
  if (max_message_bytes <= 0) return;
  // The other half is for the program and the names.
  chunk_bytes_ = std::clamp(max_message_bytes / 2, SizeOf(DType::kI64), options_.chunk_bytes);
}

std::string Router::Instance() {
  const MutexLock lock(mutex_);
  return instance_;
}

absl::Status Router::Review(const Attempt& attempt, absl::Status status) {
  const std::string& required = attempt.envelope.required_instance;
  const std::string& answered = attempt.envelope.instance_id;
  if (replicas_ || options_.follow_restarts || answered.empty()) return status;
  if (status.ok() && answered == required) return status;

  const MutexLock lock(mutex_);
  if (instance_.empty()) instance_ = answered;
  if (absl::IsFailedPrecondition(status) && !required.empty() && answered != required) {
    if (instance_ == required) instance_ = answered;
    restarted_ = true;
    absl::Status restart = absl::FailedPreconditionError(absl::StrCat(
        "the server at ", server_->connection.address(), " has restarted or been replaced: its ",
        "instance_id was ", required, " and is now ", answered,
        ". The tensors stored there are gone; store them again and repeat the call"));
    restart.SetPayload(kRestartPayload, absl::Cord(answered));
    return restart;
  }
  // The restart may have been reported to another thread, so explain why a tensor is missing.
  if (absl::IsNotFound(status) && restarted_) {
    return absl::NotFoundError(
        absl::StrCat(status.message(), "\n(the server has restarted since this client connected)"));
  }
  return status;
}

}  // namespace halfpipe
