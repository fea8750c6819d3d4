#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/utf8.h"
#include "kernels/compiler/syntax/fixed_limits.h"
#include "server/rpc/inference_messages.h"
#include "server/rpc/run.h"
#include "server/rpc/services.h"
#include "server/store/names.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

absl::Status ServerLive(Host& host, inference::ServerLiveRequest& /*question*/,
                        inference::ServerLiveResponse& reply) {
  reply.set_live(host.engine.dispatcher().health().ok());
  return absl::OkStatus();
}

absl::Status ServerReady(Host& host, inference::ServerReadyRequest& /*question*/,
                         inference::ServerReadyResponse& reply) {
  reply.set_ready(host.health().ok());
  return absl::OkStatus();
}

absl::Status ServerMetadata(Host& host, inference::ServerMetadataRequest& /*question*/,
                            inference::ServerMetadataResponse& reply) {
  reply.set_name("halfpipe");
  reply.set_version(host.version);
  reply.add_extensions("model_configuration");
  return absl::OkStatus();
}

// For a question about one model. After its tensors change the answer takes a compile, which must
// not run on gRPC's thread.
template <typename Question>
class ModelHandler : public Handler {
 public:
  using Handler::Handler;

  absl::Status OnMessage(Incoming message) final {
    Question question;
    HP_RETURN_IF_ERROR(message.ParseInto(question));
    auto model = FindModel(host(), question.name(), question.version());
    if (!model.ok()) {
      Answer(question.name(), {.error = model.status()});
      return absl::OkStatus();
    }
    const auto wanted = [this, self = shared_from_this()] {
      return exchange().has_ended() ? absl::CancelledError() : absl::OkStatus();
    };
    host().engine.Describe(exchange().caller(), *std::move(model), wanted,
                           [this, self = shared_from_this(), name = question.name()](
                               const absl::StatusOr<NamedProgram::SharedDescription>& description) {
                             if (!description.ok()) return exchange().Finish(description.status());
                             Answer(name, **description);
                           });
    return absl::OkStatus();
  }

 private:
  // Ends the call. The description's error also says if there is no such model.
  virtual void Answer(const std::string& name, const NamedProgram::Description& model) = 0;
};

class ModelReadyHandler final : public ModelHandler<inference::ModelReadyRequest> {
 public:
  using ModelHandler::ModelHandler;

 private:
  void Answer(const std::string& /*name*/, const NamedProgram::Description& model) override {
    inference::ModelReadyResponse reply;
    reply.set_ready(host().health().ok() && model.error.ok());
    exchange().Reply(Outgoing(reply));
  }
};

template <typename Question, typename Reply>
class ModelInfoHandler final : public ModelHandler<Question> {
 public:
  using ModelHandler<Question>::ModelHandler;

 private:
  void Answer(const std::string& name, const NamedProgram::Description& model) override {
    if (!model.error.ok()) return this->exchange().Finish(model.error);
    Reply reply;
    DescribeModel(name, model, reply);
    this->exchange().Reply(Outgoing(reply));
  }
};

using ModelMetadataHandler =
    ModelInfoHandler<inference::ModelMetadataRequest, inference::ModelMetadataResponse>;
using ModelConfigHandler =
    ModelInfoHandler<inference::ModelConfigRequest, inference::ModelConfigResponse>;

// Such a call reserves nothing for being open, so that a full server still describes its models.
template <typename MethodHandler>
Method ModelMethod(std::string name) {
  Method method = MethodOf<MethodHandler>(std::move(name));
  method.is_charged = false;
  return method;
}

// The id stays in memory until the reply echoes it, so its size is limited.
absl::Status CheckId(const inference::ModelInferRequest& request) {
  if (request.id().size() <= kMaxNameBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("`id` has ", request.id().size(), " bytes, and the limit is ", kMaxNameBytes));
}

class InferHandler final : public WholeRunHandler {
 public:
  using WholeRunHandler::WholeRunHandler;

  absl::Status OnMessage(Incoming message) override {
    inference::ModelInferRequest parsed;
    HP_RETURN_IF_ERROR(message.ParseInto(parsed));
    HP_RETURN_IF_ERROR(CheckId(parsed));
    run().CountFor(parsed.model_name());
    HP_ASSIGN_OR_RETURN(Inference inference, TakeInference(host(), parsed));
    Start(std::move(inference.request), std::move(inference.format));
    return absl::OkStatus();
  }
};

// Reads the next request only once the previous reply is written, so a stream holds at most one
// run's memory. --max_run_time bounds each run, and each wait for the next request.
class StreamInferHandler final : public Handler {
 public:
  using Handler::Handler;

  absl::Status OnMessage(Incoming message) override {
    inference::ModelInferRequest parsed;
    HP_RETURN_IF_ERROR(message.ParseInto(parsed));
    HP_RETURN_IF_ERROR(CheckId(parsed));
    exchange().RestartClock();
    const auto run = std::make_shared<Run>(host(), exchange().caller());
    run->CountFor(parsed.model_name());
    {
      const MutexLock lock(mutex_);
      if (ended_) return absl::OkStatus();
      HP_DCHECK(run_ == nullptr);
      run_ = run;
    }
    Run::Done done = [this, self = shared_from_this(), run,
                      id = parsed.id()](absl::StatusOr<Outgoing> response) {
      run->End(response.status());
      if (absl::IsDeadlineExceeded(response.status())) return exchange().Finish(response.status());
      exchange().Write(response.ok() ? Success(*std::move(response))
                                     : Failure(id, response.status()));
    };
    absl::StatusOr<Inference> inference = TakeInference(host(), parsed);
    if (inference.ok()) {
      run->StartWhole(std::move(inference->request), std::move(inference->format), std::move(done));
    } else {
      done(inference.status());
    }
    return absl::OkStatus();
  }

  void OnWritten() override {
    {
      const MutexLock lock(mutex_);
      run_.reset();
    }
    exchange().RestartClock();
    OnHealthChanged();
    exchange().Read();
  }

  absl::Status OnClosed() override {
    exchange().Finish(absl::OkStatus());
    return absl::OkStatus();
  }

  void OnHealthChanged() override {
    MutexLock lock(mutex_);
    if (run_ != nullptr || host().phase != Phase::kDraining) return;
    lock.Unlock();
    exchange().Finish(host().CheckPhase());
  }

  void OnEnded(const absl::Status& status) override {
    MutexLock lock(mutex_);
    ended_ = true;
    const std::shared_ptr<Run> run = std::move(run_);
    lock.Unlock();
    if (run != nullptr) run->End(status);
  }

 private:
  // Triton's clients keep waiting for replies to a request until one is marked as final.
  static inference::ModelStreamInferResponse FinalReply() {
    inference::ModelStreamInferResponse reply;
    auto& parameters = *reply.mutable_infer_response()->mutable_parameters();
    parameters["triton_final_response"].set_bool_param(true);
    return reply;
  }

  static Outgoing Success(Outgoing response) {
    response.AddFields(FinalReply().infer_response());
    Outgoing reply;
    reply.AddField(inference::ModelStreamInferResponse::kInferResponseFieldNumber,
                   std::move(response));
    return reply;
  }

  Outgoing Failure(const std::string& id, const absl::Status& status) const {
    LogOutcome(LogLevel::kInfo, exchange().caller().request_id, absl::StrCat("id=", Quoted(id)),
               status);
    inference::ModelStreamInferResponse reply = FinalReply();
    reply.set_error_message(std::string(ClipUtf8(status.message(), language::kMaxMessageBytes)));
    reply.mutable_infer_response()->set_id(id);
    return Outgoing(reply);
  }

  Mutex mutex_;
  // Set from when a request arrives until its reply has been written.
  std::shared_ptr<Run> run_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::vector<Method> InferenceMethods() {
  using enum Method::Access;
  const std::string service = "inference.GRPCInferenceService/";
  return {
      UnaryMethod(service + "ServerLive", kHealth, Answered::kAtOnce, ServerLive),
      UnaryMethod(service + "ServerReady", kHealth, Answered::kAtOnce, ServerReady),
      MethodOf<ModelReadyHandler>(service + "ModelReady", kStatus),
      UnaryMethod(service + "ServerMetadata", kStatus, Answered::kAtOnce, ServerMetadata),
      ModelMethod<ModelMetadataHandler>(service + "ModelMetadata"),
      ModelMethod<ModelConfigHandler>(service + "ModelConfig"),
      MethodOf<InferHandler>(service + "ModelInfer"),
      StreamingMethodOf<StreamInferHandler>(service + "ModelStreamInfer"),
  };
}

}  // namespace halfpipe
