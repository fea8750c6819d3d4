#include <algorithm>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "proto/convert.h"
#include "server/memory/byte_size.h"
#include "server/rpc/compute_messages.h"
#include "server/rpc/run.h"
#include "server/rpc/run_stream.h"
#include "server/rpc/services.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

class RunReply final : public ReplyFormat {
 public:
  RunReply(const Host& host, bool as_values, ReplyLimit limit)
      : host_(host), as_values_(as_values), limit_(limit) {}

  absl::StatusOr<int64_t> Prepare(const std::vector<Call::Output>& outputs,
                                  Call::Effect effect) override {
    effect_ = effect;
    names_.clear();
    int64_t bytes = kOutputFramingBytes;
    int64_t shared_bytes = 0;
    for (const Call::Output& output : outputs) {
      names_.push_back(output.name);
      shared_bytes += Outgoing::SharedBytes(output.type);
      bytes +=
          kOutputFramingBytes + std::ssize(output.name) +
          (as_values_ ? output.type.elements() * int64_t{sizeof(double)} : output.type.bytes());
    }
    HP_RETURN_IF_ERROR(CheckReplySize(host_, bytes, "; RunStream sends outputs of any size"));
    outputs_bytes_ = bytes;
    return as_values_ ? bytes : bytes - shared_bytes;
  }

  absl::StatusOr<Outgoing> Encode(std::vector<Tensor> tensors, const Call::Stats& stats) override {
    HP_DCHECK(tensors.size() == names_.size());
    v1::RunResponse rest;
    // Outputs above the caller's limit show that its real limit is higher, or fail anyway.
    const int64_t most_bytes = outputs_bytes_ < limit_.bytes()
                                   ? std::min(host_.max_message_bytes, limit_.bytes())
                                   : host_.max_message_bytes;
    EncodeStats(stats, most_bytes - outputs_bytes_, *rest.mutable_stats());
    Outgoing reply(rest);
    for (size_t i = 0; i < tensors.size(); ++i) {
      HP_ASSIGN_OR_RETURN(Outgoing tensor, EncodeOutput(names_[i], std::move(tensors[i])));
      Outgoing entry;  // a map entry: the key is field 1, and the value is field 2
      entry.AddField(1, names_[i]);
      entry.AddField(2, std::move(tensor));
      reply.AddField(v1::RunResponse::kOutputsFieldNumber, std::move(entry));
    }
    if (stats.profile != nullptr) {
      HP_RETURN_IF_ERROR(CheckReplySize(host_, reply.size(), "; RunStream sends a profile apart"));
    }
    HP_RETURN_IF_ERROR(limit_.Check(reply.size(), effect_));
    return reply;
  }

 private:
  absl::StatusOr<Outgoing> EncodeOutput(const std::string& name, Tensor tensor) const {
    v1::Tensor fields;
    if (as_values_) {
      HP_RETURN_IF_ERROR(EncodeTensor(name, tensor, Encoding::kValues, fields));
      return Outgoing(fields);
    }
    EncodeType(tensor.type(), fields);
    Outgoing message(fields);
    message.AddField(v1::Tensor::kDataFieldNumber, std::move(tensor));
    return message;
  }

  const Host& host_;
  const bool as_values_;
  const ReplyLimit limit_;
  Call::Effect effect_ = Call::Effect::kNone;
  std::vector<std::string> names_;
  int64_t outputs_bytes_ = 0;  // an upper bound
};

class RunHandler final : public WholeRunHandler {
 public:
  using WholeRunHandler::WholeRunHandler;

  absl::Status OnMessage(Incoming message) override {
    v1::RunRequest parsed;
    HP_RETURN_IF_ERROR(message.ParseInto(parsed));
    run().CountFor(parsed.program_name());
    HP_ASSIGN_OR_RETURN(const ReplyLimit limit, ReplyLimit::Of(parsed));
    HP_ASSIGN_OR_RETURN(Request request, TakeRequest(parsed, Delivery::kKeep, host().programs));
    Start(std::move(request), std::make_unique<RunReply>(host(), parsed.as_values(), limit));
    return absl::OkStatus();
  }
};

class ExplainHandler final : public Handler {
 public:
  using Handler::Handler;

  absl::Status OnMessage(Incoming message) override {
    const int64_t bytes = message.size();
    RunAside(bytes, [this, message = std::move(message)]() mutable {
      return Explain(std::move(message));
    });
    return absl::OkStatus();
  }

 private:
  absl::Status Explain(Incoming message) {
    v1::ExplainRequest question;
    HP_RETURN_IF_ERROR(message.ParseInto(question));
    HP_ASSIGN_OR_RETURN(Request request, TakeRequest(question, host().programs));
    const auto wanted = [this, self = shared_from_this()] {
      return exchange().has_ended() ? absl::CancelledError() : absl::OkStatus();
    };
    host().engine.Explain(
        exchange().caller(), std::move(request), wanted,
        [this, self = shared_from_this()](const absl::StatusOr<Explanation>& explanation) {
          if (!explanation.ok()) return exchange().Finish(explanation.status());
          Reply(*explanation);
        });
    return absl::OkStatus();
  }

  void Reply(const Explanation& explanation) {
    const Plan& plan = *explanation.plan;
    v1::ExplainResponse reply;
    for (const Plan::Output& output : plan.outputs) {
      if (!output.name.empty()) EncodeInfo(output.name, output.type, *reply.add_outputs());
    }
    for (const std::string& line : explanation.kernels) reply.add_kernels(line);
    reply.set_flops(plan.flops());
    reply.set_peak_memory_bytes(explanation.peak_memory_bytes);
    exchange().Reply(Outgoing(reply));
  }
};

// A page token encodes the page's last name, so the server keeps no cursor, and paging survives
// stores and deletes.
absl::Status ListTensors(Host& host, v1::ListTensorsRequest& question,
                         v1::ListTensorsResponse& reply) {
  constexpr int kDefaultPageSize = 1000;
  if (question.page_size() < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("`page_size` is ", question.page_size(), ", which is negative"));
  }
  std::string after;
  if (!absl::WebSafeBase64Unescape(question.page_token(), &after)) {
    return absl::InvalidArgumentError(absl::StrCat("the `page_token` ",
                                                   Quoted(question.page_token()),
                                                   " is no earlier page's `next_page_token`"));
  }
  const int page_size = question.page_size() == 0 ? kDefaultPageSize : question.page_size();
  // Keep a page below gRPC's default receive limit of 4 MiB, and within the free memory.
  const int64_t free_bytes = std::max(host.engine.budget().free_bytes(), kFreeMessageBytes);
  int64_t room = std::min({host.max_message_bytes / 2, 3 * kMiB, free_bytes / 2});
  // Read before the snapshot, so that every tensor in it has some time left.
  const absl::Duration now = host.engine.store().now();
  host.engine.store().snapshot().List(
      question.prefix(), after, [&](const ResidentTensor& resident) {
        if (reply.tensors_size() == page_size || room <= 0) {
          reply.set_next_page_token(absl::WebSafeBase64Escape(reply.tensors().rbegin()->name()));
          return false;
        }
        v1::TensorInfo& info = *reply.add_tensors();
        EncodeInfo(resident.name(), resident.type(), info);
        if (resident.expiry() != absl::InfiniteDuration()) {
          EncodeDuration(resident.expiry() - now, *info.mutable_ttl());
        }
        room -= kOutputFramingBytes + std::ssize(resident.name());
        return true;
      });
  return absl::OkStatus();
}

class DeleteHandler final : public Handler {
 public:
  using Handler::Handler;

  absl::Status OnMessage(Incoming message) override {
    const int64_t bytes = message.size();
    RunAside(bytes,
             [this, message = std::move(message)]() mutable { return Delete(std::move(message)); });
    return absl::OkStatus();
  }

 private:
  absl::Status Delete(Incoming message) {
    v1::DeleteTensorsRequest question;
    HP_RETURN_IF_ERROR(message.ParseInto(question));
    auto& names = *question.mutable_names();
    host().engine.Erase(
        {std::make_move_iterator(names.begin()), std::make_move_iterator(names.end())},
        question.prefix(), [this, self = shared_from_this()](const absl::StatusOr<int>& count) {
          if (!count.ok()) return exchange().Finish(count.status());
          v1::DeleteTensorsResponse reply;
          reply.set_deleted_count(*count);
          exchange().Reply(Outgoing(reply));
        });
    return absl::OkStatus();
  }
};

absl::Status GetServerInfo(Host& host, v1::GetServerInfoRequest& /*question*/,
                           v1::GetServerInfoResponse& reply) {
  reply.set_version(host.version);
  reply.set_instance_id(host.instance_id);
  reply.set_max_message_bytes(host.max_message_bytes);
  reply.set_durable(host.is_durable);
  reply.set_active_runs(host.engine.active_calls());
  for (const Dispatcher::DeviceQueue& queue : host.engine.dispatcher().device_queues()) {
    if (!queue.device.health().ok()) continue;
    const Device::Description& description = queue.device.description();
    const Device::Memory memory = host.engine.MemoryOf(queue.device);
    v1::DeviceInfo& device = *reply.add_devices();
    device.set_name(description.name);
    device.set_description(description.model);
    device.set_parallelism(description.parallelism);
    device.set_memory_limit_bytes(memory.limit_bytes);
    device.set_memory_used_bytes(memory.used_bytes);
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<Method> ComputeMethods() {
  using enum Method::Access;
  const std::string service = "halfpipe.v1.ComputeService/";
  Method delete_tensors = MethodOf<DeleteHandler>(service + "DeleteTensors");
  // A full server must accept a large deletion, since that is what frees its memory.
  delete_tensors.is_charged = false;
  delete_tensors.overdraft_bytes = 32 * kMiB;
  return {
      MethodOf<RunHandler>(service + "Run"),
      StreamingMethodOf<RunStreamHandler>(service + "RunStream"),
      MethodOf<ExplainHandler>(service + "Explain"),
      UnaryMethod(service + "ListTensors", kWork, Answered::kAside, ListTensors),
      std::move(delete_tensors),
      UnaryMethod(service + "GetServerInfo", kStatus, Answered::kAtOnce, GetServerInfo),
  };
}

}  // namespace halfpipe
