#include "client/run.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "client/text.h"
#include "kernels/base/status_macros.h"
#include "proto/convert.h"

namespace halfpipe {
namespace {

absl::Status BadReply(const absl::Status& cause) {
  return absl::InternalError(absl::StrCat("the server's reply is malformed: ", cause.message()));
}

absl::Status CheckRun(const RunCall& call) {
  HP_RETURN_IF_ERROR(CheckRequest(call.program, call.inputs));
  HP_RETURN_IF_ERROR(CheckUtf8("the device", call.options.device));
  for (const auto& [source, name] : call.options.store) {
    HP_RETURN_IF_ERROR(CheckUtf8("a name to store", source));
    HP_RETURN_IF_ERROR(CheckUtf8("a resident name", name));
  }
  for (const auto& [name, input] : call.inputs) {
    if (std::holds_alternative<TensorType>(input)) {
      return absl::InvalidArgumentError(absl::StrCat("the input '", name, "' has no elements"));
    }
  }
  return absl::OkStatus();
}

int64_t InputBytes(const Inputs& inputs) {
  int64_t bytes = 0;
  for (const auto& [name, input] : inputs) {
    if (const auto* tensor = std::get_if<Tensor>(&input)) bytes += tensor->bytes();
  }
  return bytes;
}

// If `uploads` is not null, the input tensors are added to it, and the request has only their
// types.
v1::RunRequest MakeRequest(const RunCall& call, std::vector<StreamedCall::Upload>* uploads) {
  v1::RunRequest request;
  *(call.program.named() ? request.mutable_program_name() : request.mutable_program()) =
      call.program.source();
  for (const auto& [name, input] : call.inputs) {
    v1::Tensor& message = (*request.mutable_inputs())[name];
    if (const auto* resident = std::get_if<Resident>(&input)) {
      message.set_resident(resident->name);
    } else if (const auto* weights = std::get_if<Weights>(&input)) {
      message.set_resident(weights->name());
    } else if (uploads != nullptr) {
      EncodeType(std::get<Tensor>(input).type(), message);
      uploads->push_back({name, std::get<Tensor>(input)});
    } else {
      EncodeTensor(name, std::get<Tensor>(input), Encoding::kData, message).IgnoreError();
    }
  }
  const RunOptions& options = call.options;
  request.mutable_store()->insert(options.store.begin(), options.store.end());
  if (options.ttl) EncodeDuration(*options.ttl, *request.mutable_ttl());
  if (!options.device.empty()) request.set_device(options.device);
  request.set_profile(options.profile);
  if (!call.read_prefix.empty()) request.set_read_prefix(call.read_prefix);
  request.set_max_reply_bytes(kMaxReplyBytes);
  return request;
}

RunStats MakeStats(const v1::RunStats& stats, const Envelope& envelope) {
  std::vector<KernelProfile> kernels;
  kernels.reserve(stats.kernels_size());
  for (const v1::KernelProfile& kernel : stats.kernels()) {
    kernels.push_back({kernel.description(), kernel.line(), DecodeDuration(kernel.time()),
                       kernel.flops(), kernel.bytes(), kernel.nan_count(),
                       kernel.infinity_count()});
  }
  return {stats.device(),
          stats.kernel_count(),
          DecodeDuration(stats.queue_time()),
          DecodeDuration(stats.compute_time()),
          envelope.instance_id,
          envelope.request_id,
          std::move(kernels)};
}

absl::Status RunUnary(Attempt& attempt, const RunCall& call, Outputs& outputs) {
  v1::RunResponse response;
  HP_RETURN_IF_ERROR(
      attempt.replica.connection.Call(attempt.envelope, MakeRequest(call, nullptr), response));
  for (auto& [name, message] : *response.mutable_outputs()) {
    absl::StatusOr<Tensor> tensor = TakeTensor(name, message);
    if (!tensor.ok()) return BadReply(tensor.status());
    outputs.tensors.insert_or_assign(name, *std::move(tensor));
  }
  outputs.stats = MakeStats(response.stats(), attempt.envelope);
  return absl::OkStatus();
}

// One attempt at RunStream. It passes the chunks to a callback, or assembles whole tensors if there
// is none.
class StreamedRun {
 public:
  StreamedRun(Attempt& attempt, const RunCall& call, const ChunkCallback* on_chunk)
      : attempt_(attempt), call_(call), on_chunk_(on_chunk) {}

  absl::Status Run(int64_t chunk_bytes) {
    std::vector<StreamedCall::Upload> uploads;
    const v1::RunRequest start = MakeRequest(call_, &uploads);
    progress_.to_send = InputBytes(call_.inputs);
    HP_RETURN_IF_ERROR(attempt_.replica.connection.Stream(
        attempt_.envelope, {start, std::move(uploads), chunk_bytes,
                            [this](int64_t bytes) { Advance(progress_.sent, bytes); },
                            [this](v1::RunStreamResponse& reply) { return Take(reply); }}));
    for (const auto& [name, output] : arriving_) {
      const absl::Status complete =
          output.assembler ? output.assembler->CheckComplete() : output.sequence.CheckComplete();
      if (!complete.ok()) return BadReply(complete);
    }
    return absl::OkStatus();
  }

  StreamedOutputs Summary() const { return {infos_, MakeStats(stats_, attempt_.envelope)}; }

  Outputs Assembled() const {
    Outputs outputs{.stats = MakeStats(stats_, attempt_.envelope)};
    for (const auto& [name, output] : arriving_) {
      if (output.assembler) outputs.tensors.emplace(name, output.assembler->tensor());
    }
    return outputs;
  }

 private:
  struct Arriving {
    TensorInfo info;
    ChunkSequence sequence;
    std::optional<ChunkAssembler> assembler;
  };

  absl::Status Take(v1::RunStreamResponse& reply) {
    if (reply.has_chunk()) return TakeChunk(*reply.mutable_chunk());
    if (reply.has_stats()) stats_ = reply.stats();
    for (const v1::TensorInfo& info : reply.header().outputs()) HP_RETURN_IF_ERROR(Expect(info));
    return absl::OkStatus();
  }

  absl::Status Expect(const v1::TensorInfo& message) {
    const absl::StatusOr<TensorType> type = DecodeType(message);
    if (!type.ok()) return BadReply(type.status());
    Arriving output{{message.name(), *type}, {message.name(), *type}};
    if (on_chunk_ == nullptr) {
      HP_ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(*type));
      output.assembler.emplace(message.name(), std::move(whole));
    }
    infos_.push_back(output.info);
    arriving_.emplace(message.name(), std::move(output));
    progress_.to_receive += type->bytes();
    return absl::OkStatus();
  }

  absl::Status TakeChunk(v1::Chunk& chunk) {
    const auto found = arriving_.find(chunk.name());
    if (found == arriving_.end()) return BadReply(UnexpectedChunkError(chunk));
    Arriving& output = found->second;
    Advance(progress_.received, std::ssize(chunk.data()));
    if (!output.assembler) return HandOver(output, chunk);
    const absl::Status added = output.assembler->Add(chunk);
    return added.ok() ? added : BadReply(added);
  }

  absl::Status HandOver(Arriving& output, v1::Chunk& chunk) {
    const absl::StatusOr<int64_t> count = output.sequence.Accept(chunk);
    if (!count.ok()) return BadReply(count.status());
    v1::Tensor message;
    EncodeType({output.info.type.dtype, {*count}}, message);
    message.mutable_data()->swap(*chunk.mutable_data());
    absl::StatusOr<Tensor> elements = TakeTensor(output.info.name, message);
    if (!elements.ok()) return BadReply(elements.status());
    attempt_.is_last = true;
    return (*on_chunk_)({output.info, chunk.offset(), *std::move(elements)});
  }

  void Advance(int64_t& counter, int64_t bytes) {
    counter += bytes;
    if (call_.options.on_progress) call_.options.on_progress(progress_);
  }

  Attempt& attempt_;
  const RunCall& call_;
  const ChunkCallback* on_chunk_;
  std::vector<TensorInfo> infos_;
  std::map<std::string, Arriving> arriving_;
  v1::RunStats stats_;
  Progress progress_;
};

absl::StatusOr<bool> IsResident(Attempt& attempt, const std::string& name) {
  v1::ListTensorsRequest request;
  request.set_prefix(name);
  request.set_page_size(1);
  v1::ListTensorsResponse response;
  HP_RETURN_IF_ERROR(attempt.replica.connection.Call(attempt.envelope, request, response));
  return !response.tensors().empty();
}

absl::Status Upload(Attempt& attempt, const Weights& weights, int64_t chunk_bytes) {
  const Program program = "x";
  const Inputs inputs = {{"x", weights.tensor()}};
  const RunOptions options = {.store = {{"result", weights.name()}}, .ttl = weights.ttl()};
  const RunCall call{program, inputs, options};
  return StreamedRun(attempt, call, nullptr).Run(chunk_bytes);
}

// Uploads the Weights that the replica lacks. After DATA_LOSS, `damaged` makes it upload all of
// them.
absl::Status SupplyWeights(Attempt& attempt, const Inputs& inputs, bool damaged,
                           int64_t chunk_bytes) {
  UploadGate& gate = attempt.replica.upload_gate;
  if (!gate.Enter(attempt.envelope.deadline)) {
    return absl::DeadlineExceededError("another call's upload of weights took too long");
  }
  const absl::Cleanup leave = [&] { gate.Leave(); };
  for (const auto& [name, input] : inputs) {
    const auto* weights = std::get_if<Weights>(&input);
    if (weights == nullptr) continue;
    HP_ASSIGN_OR_RETURN(const bool resident, IsResident(attempt, weights->name()));
    if (damaged || !resident) HP_RETURN_IF_ERROR(Upload(attempt, *weights, chunk_bytes));
  }
  return absl::OkStatus();
}

bool HasWeights(const Inputs& inputs) {
  return std::ranges::any_of(
      inputs, [](const auto& input) { return std::holds_alternative<Weights>(input.second); });
}

using RunOnce = absl::FunctionRef<absl::Status(Attempt&, const RunCall&)>;

// Sends the Weights as plain inputs, which the server reserves memory for all at once and cannot
// evict. So this either runs, or shows that they do not fit together.
absl::Status RunWithWeightsInline(Attempt& attempt, const RunCall& call, RunOnce run) {
  Inputs inputs;
  for (const auto& [name, input] : call.inputs) {
    const auto* weights = std::get_if<Weights>(&input);
    inputs.emplace(name, weights != nullptr ? Input(weights->tensor()) : input);
  }
  absl::Status status =
      run(attempt, {call.program, inputs, call.options, call.effect, call.expects_large_reply});
  if (!absl::IsResourceExhausted(status) || attempt.is_last) return status;
  return absl::ResourceExhaustedError(absl::StrCat(
      "the server has no room for all of this call's Weights together: ", status.message()));
}

absl::Status RunWithWeights(Router& router, const RunCall& call, RunOnce run) {
  // The second round is for Weights that the first round evicted, or that expired meanwhile.
  constexpr int kUploadRounds = 2;
  HP_RETURN_IF_ERROR(CheckRun(call));
  return router.Call(call.effect, call.options.deadline, [&](Attempt& attempt) {
    for (int round = 0;; ++round) {
      absl::Status status = run(attempt, call);
      // A call that fails for want of a tensor has stored nothing, so it can be sent again.
      if (!absl::IsNotFound(status) && !absl::IsDataLoss(status)) return status;
      if (attempt.is_last || !HasWeights(call.inputs)) return status;
      if (round == kUploadRounds) return RunWithWeightsInline(attempt, call, run);
      HP_RETURN_IF_ERROR(
          SupplyWeights(attempt, call.inputs, absl::IsDataLoss(status), router.chunk_bytes()));
    }
  });
}

}  // namespace

absl::Status CheckRequest(const Program& program, const Inputs& inputs) {
  HP_RETURN_IF_ERROR(CheckUtf8("the program", program.source()));
  for (const auto& [name, input] : inputs) {
    HP_RETURN_IF_ERROR(CheckUtf8("an input's name", name));
    if (const auto* resident = std::get_if<Resident>(&input)) {
      if (resident->name.empty()) return absl::InvalidArgumentError("a resident name is empty");
      HP_RETURN_IF_ERROR(CheckUtf8("a resident name", resident->name));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Outputs> RunForOutputs(Router& router, const RunCall& call) {
  const int64_t chunk_bytes = router.chunk_bytes();
  bool large_reply = call.expects_large_reply;
  Outputs outputs;
  HP_RETURN_IF_ERROR(RunWithWeights(router, call, [&](Attempt& attempt, const RunCall& sent) {
    if (!large_reply && InputBytes(sent.inputs) <= chunk_bytes) {
      absl::Status status = RunUnary(attempt, sent, outputs);
      if (!attempt.envelope.try_stream) return status;
      large_reply = true;
    }
    StreamedRun run(attempt, sent, nullptr);
    HP_RETURN_IF_ERROR(run.Run(chunk_bytes));
    outputs = run.Assembled();
    return absl::OkStatus();
  }));
  return outputs;
}

absl::StatusOr<StreamedOutputs> RunForChunks(Router& router, const RunCall& call,
                                             const ChunkCallback& on_chunk) {
  if (!on_chunk) return absl::InvalidArgumentError("RunStream needs a callback");
  StreamedOutputs outputs;
  HP_RETURN_IF_ERROR(RunWithWeights(router, call, [&](Attempt& attempt, const RunCall& sent) {
    StreamedRun run(attempt, sent, &on_chunk);
    HP_RETURN_IF_ERROR(run.Run(router.chunk_bytes()));
    outputs = run.Summary();
    return absl::OkStatus();
  }));
  return outputs;
}

}  // namespace halfpipe
