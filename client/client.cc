#include "halfpipe/client.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/router.h"
#include "client/run.h"
#include "client/text.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "proto/convert.h"

namespace halfpipe {
namespace {

template <typename Response, typename Request>
absl::StatusOr<Response> Call(Router& router, Effect effect, const CallOptions& options,
                              const Request& request) {
  Response response;
  HP_RETURN_IF_ERROR(router.Call(effect, options.deadline, [&](Attempt& attempt) {
    return attempt.replica.connection.Call(attempt.envelope, request, response);
  }));
  return response;
}

absl::Status AppendInfos(const google::protobuf::RepeatedPtrField<v1::TensorInfo>& messages,
                         std::vector<TensorInfo>& infos) {
  for (const v1::TensorInfo& message : messages) {
    HP_ASSIGN_OR_RETURN(TensorType type, DecodeType(message));
    infos.push_back({message.name(), std::move(type)});
    if (message.has_ttl()) infos.back().ttl = DecodeDuration(message.ttl());
  }
  return absl::OkStatus();
}

void Describe(const Input& input, v1::Tensor& message) {
  if (const auto* resident = std::get_if<Resident>(&input)) {
    message.set_resident(resident->name);
  } else if (const auto* weights = std::get_if<Weights>(&input)) {
    EncodeType(weights->tensor().type(), message);
  } else if (const auto* tensor = std::get_if<Tensor>(&input)) {
    EncodeType(tensor->type(), message);
  } else {
    EncodeType(std::get<TensorType>(input), message);
  }
}

Effect EffectOf(const RunOptions& options) {
  return options.store.empty() ? Effect::kReads : Effect::kChanges;
}

// Options for the first call. Its deadline bounds the wait for a peer that accepts the connection
// and then never answers.
CallOptions Greeting(const ClientOptions& options, absl::Time deadline) {
  return {.deadline = std::min(deadline, absl::Now() + options.retry_for + absl::Seconds(20))};
}

}  // namespace

Program Program::Named(std::string name) {
  Program program(std::move(name));
  program.named_ = true;
  return program;
}

Weights::Weights(Tensor tensor, std::optional<absl::Duration> ttl)
    : tensor_(std::move(tensor)), name_(ContentName(tensor_)), ttl_(ttl) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options,
                                       absl::Time deadline) {
  HP_ASSIGN_OR_RETURN(std::shared_ptr<Router> router, Router::ToServer(address, options));
  Client client(std::move(router));
  HP_RETURN_IF_ERROR(client.Info(Greeting(options, deadline)).status());
  return client;
}

absl::StatusOr<Client> Client::ConnectToReplicas(const std::vector<std::string>& addresses,
                                                 const ClientOptions& options,
                                                 absl::Time deadline) {
  HP_ASSIGN_OR_RETURN(std::shared_ptr<Router> router, Router::ToReplicas(addresses, options));
  Client client(std::move(router));
  HP_RETURN_IF_ERROR(client.Info(Greeting(options, deadline)).status());
  return client;
}

absl::StatusOr<Outputs> Client::Run(const Program& program, const Inputs& inputs,
                                    const RunOptions& options) const {
  // Only a stream has progress to report.
  return RunForOutputs(
      *router_, {program, inputs, options, EffectOf(options), options.on_progress != nullptr});
}

absl::StatusOr<StreamedOutputs> Client::RunStream(const Program& program, const Inputs& inputs,
                                                  const ChunkCallback& on_chunk,
                                                  const RunOptions& options) const {
  return RunForChunks(*router_, {program, inputs, options, EffectOf(options)}, on_chunk);
}

absl::StatusOr<Explanation> Client::Explain(const Program& program, const Inputs& inputs,
                                            const CallOptions& options) const {
  HP_RETURN_IF_ERROR(CheckRequest(program, inputs));
  v1::ExplainRequest request;
  *(program.named() ? request.mutable_program_name() : request.mutable_program()) =
      program.source();
  for (const auto& [name, input] : inputs) Describe(input, (*request.mutable_inputs())[name]);
  HP_ASSIGN_OR_RETURN(const auto response,
                      Call<v1::ExplainResponse>(*router_, Effect::kReads, options, request));
  Explanation explanation{.kernels = {response.kernels().begin(), response.kernels().end()},
                          .flops = response.flops(),
                          .peak_memory_bytes = response.peak_memory_bytes()};
  HP_RETURN_IF_ERROR(AppendInfos(response.outputs(), explanation.outputs));
  return explanation;
}

absl::Status Client::Put(const std::string& name, const Tensor& tensor,
                         const PutOptions& options) const {
  const RunOptions run = {
      {{"result", name}}, options.ttl, options.device, options.deadline, options.on_progress};
  return RunForOutputs(*router_, {"x", {{"x", tensor}}, run, Effect::kUploads}).status();
}

absl::StatusOr<Tensor> Client::Get(const std::string& name, const CallOptions& options) const {
  HP_ASSIGN_OR_RETURN(auto tensors, GetMany({name}, options));
  return std::move(tensors.begin()->second);
}

absl::StatusOr<std::map<std::string, Tensor>> Client::GetMany(const std::vector<std::string>& names,
                                                              const CallOptions& options) const {
  std::map<std::string, Tensor> tensors;
  for (const std::string& name : names) tensors.try_emplace(name);
  if (tensors.empty()) return tensors;
  // A program cannot spell every resident name, so each gets an alias. The aliases are short, as a
  // program's length is limited, and of one width, so that they sort as the names do.
  const int digits = static_cast<int>(std::bit_width(tensors.size()) + 3) / 4;
  std::string program = "return ";
  Inputs inputs;
  for (const auto& [name, tensor] : tensors) {
    const std::string alias = absl::StrFormat("t%0*x", digits, inputs.size());
    absl::StrAppend(&program, inputs.empty() ? "" : ",", alias);
    inputs.emplace(alias, Resident{name});
  }
  const RunOptions run = {.deadline = options.deadline, .on_progress = options.on_progress};
  HP_ASSIGN_OR_RETURN(Outputs outputs, RunForOutputs(*router_, {.program = program,
                                                                .inputs = inputs,
                                                                .options = run,
                                                                .expects_large_reply = true}));
  if (outputs.tensors.size() != tensors.size()) {
    return absl::InternalError("the server sent no tensor for some name, or too many");
  }
  auto output = outputs.tensors.begin();
  for (auto& [name, tensor] : tensors) tensor = std::move((output++)->second);
  return tensors;
}

absl::StatusOr<std::map<std::string, Tensor>> Client::GetPrefix(const std::string& prefix,
                                                                const CallOptions& options) const {
  if (prefix.empty()) return absl::InvalidArgumentError("the prefix is empty");
  HP_RETURN_IF_ERROR(CheckUtf8("the prefix", prefix));
  const RunOptions run = {.deadline = options.deadline, .on_progress = options.on_progress};
  HP_ASSIGN_OR_RETURN(Outputs outputs, RunForOutputs(*router_, {.program = "",
                                                                .inputs = {},
                                                                .options = run,
                                                                .expects_large_reply = true,
                                                                .read_prefix = prefix}));
  return std::move(outputs.tensors);
}

absl::StatusOr<std::vector<TensorInfo>> Client::List(const std::string& prefix,
                                                     const CallOptions& options) const {
  HP_RETURN_IF_ERROR(CheckUtf8("the prefix", prefix));
  std::vector<TensorInfo> infos;
  // All pages in one attempt, so that they come from one replica.
  HP_RETURN_IF_ERROR(router_->Call(Effect::kReads, options.deadline, [&](Attempt& attempt) {
    infos.clear();
    v1::ListTensorsRequest request;
    request.set_prefix(prefix);
    do {
      v1::ListTensorsResponse response;
      HP_RETURN_IF_ERROR(attempt.replica.connection.Call(attempt.envelope, request, response));
      HP_RETURN_IF_ERROR(AppendInfos(response.tensors(), infos));
      request.set_page_token(response.next_page_token());
    } while (!request.page_token().empty());
    return absl::OkStatus();
  }));
  return infos;
}

absl::StatusOr<int> Client::Delete(const std::vector<std::string>& names,
                                   const CallOptions& options) const {
  v1::DeleteTensorsRequest request;
  for (const std::string& name : names) {
    HP_RETURN_IF_ERROR(CheckUtf8("a resident name", name));
    request.add_names(name);
  }
  HP_ASSIGN_OR_RETURN(const auto response, Call<v1::DeleteTensorsResponse>(
                                               *router_, Effect::kChanges, options, request));
  return response.deleted_count();
}

absl::StatusOr<int> Client::DeletePrefix(const std::string& prefix,
                                         const CallOptions& options) const {
  if (prefix.empty()) return absl::InvalidArgumentError("the prefix is empty");
  HP_RETURN_IF_ERROR(CheckUtf8("the prefix", prefix));
  v1::DeleteTensorsRequest request;
  request.set_prefix(prefix);
  HP_ASSIGN_OR_RETURN(const auto response, Call<v1::DeleteTensorsResponse>(
                                               *router_, Effect::kChanges, options, request));
  return response.deleted_count();
}

absl::StatusOr<ServerInfo> Client::Info(const CallOptions& options) const {
  HP_ASSIGN_OR_RETURN(const auto response,
                      Call<v1::GetServerInfoResponse>(*router_, Effect::kInspects, options,
                                                      v1::GetServerInfoRequest()));
  ServerInfo info{response.version(), response.instance_id(), response.active_runs(),
                  response.max_message_bytes()};
  info.durable = response.durable();
  router_->FitChunksTo(info.max_message_bytes);
  for (const v1::DeviceInfo& device : response.devices()) {
    info.devices.push_back({device.name(), device.description(), device.parallelism(),
                            device.memory_limit_bytes(), device.memory_used_bytes()});
  }
  return info;
}

absl::Status CheckHealth(const std::string& address, const ClientOptions& options,
                         absl::Time deadline, const std::string& service) {
  HP_RETURN_IF_ERROR(CheckUtf8("the service", service));
  HP_ASSIGN_OR_RETURN(const std::shared_ptr<Router> router, Router::ToServer(address, options));
  return router->Call(Effect::kInspects, Greeting(options, deadline).deadline,
                      [&](Attempt& attempt) {
                        return attempt.replica.connection.CheckHealth(attempt.envelope, service);
                      });
}

}  // namespace halfpipe
