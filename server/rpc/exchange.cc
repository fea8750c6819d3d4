#include "server/rpc/exchange.h"

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

class UnaryHandler final : public Handler {
 public:
  UnaryHandler(Host& host, std::shared_ptr<Exchange> exchange, Answered where, Answer answer)
      : Handler(host, std::move(exchange)), where_(where), answer_(std::move(answer)) {}

  absl::Status OnMessage(Incoming message) override {
    if (where_ == Answered::kAtOnce) return Reply(std::move(message));
    const int64_t bytes = message.size();
    RunAside(bytes,
             [this, message = std::move(message)]() mutable { return Reply(std::move(message)); });
    return absl::OkStatus();
  }

 private:
  absl::Status Reply(Incoming message) {
    HP_ASSIGN_OR_RETURN(Outgoing reply, answer_(host(), std::move(message)));
    exchange().Reply(std::move(reply));
    return absl::OkStatus();
  }

  const Answered where_;
  const Answer answer_;
};

}  // namespace

absl::Status Host::CheckPhase() const {
  const Phase now = phase;
  if (now == Phase::kServing) return absl::OkStatus();
  return absl::UnavailableError(now == Phase::kLoading ? "the server is still loading its files"
                                                       : "the server is draining");
}

absl::Status Host::health() const {
  HP_RETURN_IF_ERROR(CheckPhase());
  return engine.dispatcher().health();
}

absl::Status Handler::OnClosed() {
  return absl::InvalidArgumentError("the call ended before its request");
}

void Handler::RunAside(int64_t bytes, std::function<absl::Status()> work) {
  host_.engine.RunAside(exchange_->caller(), bytes, admitted(),
                        [self = shared_from_this(), work = std::move(work)](absl::Status status) {
                          if (self->exchange_->has_ended()) return;
                          if (status.ok()) status = work();
                          if (!status.ok()) self->exchange_->Finish(std::move(status));
                        });
}

Method UnaryMethod(std::string name, Method::Access access, Answered where, Answer answer) {
  return {std::move(name), access,
          [where, answer = std::move(answer)](Host& host, std::shared_ptr<Exchange> exchange) {
            return std::make_shared<UnaryHandler>(host, std::move(exchange), where, answer);
          }};
}

}  // namespace halfpipe
