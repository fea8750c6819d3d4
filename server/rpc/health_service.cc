// The standard health service. gRPC's built-in one will not do, because it says SERVING as soon as
// the port opens, before any file is loaded.
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "server/rpc/services.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

HealthCheckResponse::ServingStatus StatusOf(const Host& host, const std::string& service) {
  // Liveness probes must not restart a server that is loading or draining.
  if (service == "liveness") {
    return host.engine.dispatcher().health().ok() ? HealthCheckResponse::SERVING
                                                  : HealthCheckResponse::NOT_SERVING;
  }
  if (service.empty() || service == "halfpipe.v1.ComputeService" ||
      service == "inference.GRPCInferenceService") {
    return host.health().ok() ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING;
  }
  return HealthCheckResponse::SERVICE_UNKNOWN;
}

absl::Status Check(Host& host, HealthCheckRequest& question, HealthCheckResponse& reply) {
  reply.set_status(StatusOf(host, question.service()));
  if (reply.status() != HealthCheckResponse::SERVICE_UNKNOWN) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("no service is named ", Quoted(question.service())));
}

class Watch final : public Handler {
 public:
  using Handler::Handler;

  absl::Status OnMessage(Incoming message) override {
    HealthCheckRequest question;
    HP_RETURN_IF_ERROR(message.ParseInto(question));
    {
      const MutexLock lock(mutex_);
      service_ = question.service().substr(0, kMaxNameBytes);
    }
    exchange().StopClock();
    OnWritten();
    return absl::OkStatus();
  }

  void OnWritten() override {
    mutex_.Lock();
    may_write_ = true;
    UpdateAndUnlock();
  }

  void OnHealthChanged() override {
    mutex_.Lock();
    if (!may_write_) return mutex_.Unlock();
    UpdateAndUnlock();
  }

 private:
  // Sends the status if it has changed. Otherwise the client is up to date, and a drain ends the
  // watch.
  void UpdateAndUnlock() ABSL_UNLOCK_FUNCTION(mutex_) {
    const bool draining = host().phase == Phase::kDraining;
    HealthCheckResponse reply;
    reply.set_status(StatusOf(host(), service_));
    const bool is_news = std::exchange(sent_, reply.status()) != reply.status();
    may_write_ = !is_news;
    mutex_.Unlock();
    if (is_news) {
      exchange().Write(Outgoing(reply));
    } else if (draining) {
      exchange().Finish(host().CheckPhase());
    }
  }

  Mutex mutex_;
  std::string service_ ABSL_GUARDED_BY(mutex_);
  // False until the request has arrived, and while a write is in flight.
  bool may_write_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<HealthCheckResponse::ServingStatus> sent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::vector<Method> HealthMethods() {
  using enum Method::Access;
  return {UnaryMethod("grpc.health.v1.Health/Check", kHealth, Answered::kAtOnce, Check),
          MethodOf<Watch>("grpc.health.v1.Health/Watch", kHealth)};
}

}  // namespace halfpipe
