#include "server/rpc/compute_messages.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/describe.h"
#include "proto/convert.h"
#include "proto/rpc.h"
#include "server/engine/profile/call_profile.h"
#include "server/memory/byte_size.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

absl::StatusOr<Input> TakeInput(const std::string& name, v1::Tensor& message, bool type_suffices) {
  HP_ASSIGN_OR_RETURN(const TensorForm form, FormOf(name, message));
  if (form == TensorForm::kResident) return ResidentName{message.resident()};
  if (form == TensorForm::kTypeOnly && type_suffices) {
    HP_ASSIGN_OR_RETURN(TensorType type, DecodeType(name, message));
    return type;
  }
  HP_ASSIGN_OR_RETURN(Tensor tensor, TakeTensor(name, message));
  return tensor;
}

template <typename Message>
absl::StatusOr<Request> TakeProgramAndInputs(Message& message, const Programs& programs,
                                             bool type_suffices) {
  // A copy, as the parsed string may have far more room than text.
  Request request{.program = message.program()};
  if (!message.program_name().empty()) {
    if (!request.program.empty()) {
      return absl::InvalidArgumentError("give `program` or `program_name`, not both");
    }
    HP_ASSIGN_OR_RETURN(request.named, programs.Find(message.program_name()));
    std::set<absl::string_view> names;
    for (const auto& [name, tensor] : message.inputs()) names.insert(name);
    HP_RETURN_IF_ERROR(request.named->CheckInputs(names));
    request.program = request.named->text();
  }
  for (auto& [name, tensor] : *message.mutable_inputs()) {
    HP_ASSIGN_OR_RETURN(request.inputs[name], TakeInput(name, tensor, type_suffices));
  }
  return request;
}

void EncodeProfile(const CallProfile& profile, int64_t max_bytes, v1::RunStats& message) {
  const int64_t room = std::max<int64_t>(max_bytes - BareStatsBytes(profile), 0);
  int64_t wanted = 0;
  for (const CallProfile::Kernel& kernel : profile.kernels())
    wanted += std::ssize(kernel.description);
  const int64_t most_bytes = wanted <= room ? room : room / profile.kernel_count();
  for (const CallProfile::Kernel& kernel : profile.kernels()) {
    v1::KernelProfile& added = *message.add_kernels();
    added.set_description(Shortened(kernel.description, most_bytes));
    added.set_line(kernel.line);
    EncodeDuration(absl::Seconds(kernel.measures.seconds), *added.mutable_time());
    added.set_flops(kernel.flops);
    added.set_bytes(kernel.bytes);
    added.set_nan_count(kernel.measures.written.nans);
    added.set_infinity_count(kernel.measures.written.infinities);
  }
}

}  // namespace

absl::StatusOr<Request> TakeRequest(v1::RunRequest& message, Delivery delivery,
                                    const Programs& programs) {
  HP_ASSIGN_OR_RETURN(Request request,
                      TakeProgramAndInputs(message, programs, delivery == Delivery::kStream));
  for (const auto& [source, name] : message.store()) request.store.emplace(source, name);
  if (message.has_ttl()) request.ttl = DecodeDuration(message.ttl());
  request.device = message.device();
  request.delivery = delivery;
  request.profile = message.profile();
  request.read_prefix = message.read_prefix();
  return request;
}

absl::StatusOr<Request> TakeRequest(v1::ExplainRequest& message, const Programs& programs) {
  return TakeProgramAndInputs(message, programs, /*type_suffices=*/true);
}

absl::StatusOr<ReplyLimit> ReplyLimit::Of(const v1::RunRequest& message) {
  if (message.max_reply_bytes() >= 0) return ReplyLimit(message.max_reply_bytes());
  return absl::InvalidArgumentError(
      absl::StrCat("`max_reply_bytes` is ", message.max_reply_bytes(), ", which is negative"));
}

int64_t ReplyLimit::bytes() const {
  constexpr int64_t kGrpcsDefaultBytes = 4 * kMiB;
  return stated_bytes_ > 0 ? stated_bytes_ : kGrpcsDefaultBytes;
}

absl::Status ReplyLimit::Check(int64_t reply_bytes, Call::Effect effect) const {
  const bool applies =
      effect == Call::Effect::kUpdate || (effect == Call::Effect::kStore && stated_bytes_ > 0);
  if (!applies || reply_bytes <= bytes()) return absl::OkStatus();
  return AdviseStream(absl::ResourceExhaustedError(absl::StrCat(
      "the reply would take ", reply_bytes, " bytes, but the caller can receive ", bytes(),
      ", so nothing was stored; use RunStream, or raise the client's receive limit and state it in "
      "`max_reply_bytes`")));
}

int64_t BareStatsBytes(const CallProfile& profile) {
  constexpr int64_t kOwnFieldsBytes = 128;
  constexpr int64_t kKernelBytes = 72;
  return kOwnFieldsBytes + profile.kernel_count() * kKernelBytes;
}

int64_t FullStatsBytes(const CallProfile& profile) {
  return BareStatsBytes(profile) + profile.kernel_count() * profile.most_description_bytes();
}

void EncodeStats(const Call::Stats& stats, int64_t max_bytes, v1::RunStats& message) {
  message.set_device(stats.device);
  message.set_kernel_count(stats.kernel_count);
  EncodeDuration(absl::Seconds(stats.queue_seconds), *message.mutable_queue_time());
  EncodeDuration(absl::Seconds(stats.compute_seconds), *message.mutable_compute_time());
  if (stats.profile != nullptr) EncodeProfile(*stats.profile, max_bytes, message);
}

std::optional<ChunkHeading> PeekChunk(const Incoming& message) {
  Incoming::Reader reader(message);
  google::protobuf::io::CodedInputStream input(&reader);
  int length = 0;
  const auto fills_the_rest = [&] {
    return input.ReadVarintSizeAsInt(&length) && length == message.size() - input.CurrentPosition();
  };
  if (input.ReadTag() != BytesTag(v1::RunStreamRequest::kChunkFieldNumber) || !fills_the_rest() ||
      input.ReadTag() != BytesTag(v1::Chunk::kNameFieldNumber)) {
    return std::nullopt;
  }
  ChunkHeading heading;
  if (!input.ReadVarintSizeAsInt(&length) || std::cmp_greater(length, kMaxNameBytes) ||
      !input.ReadString(&heading.name, length)) {
    return std::nullopt;
  }
  uint32_t tag = input.ReadTag();
  if (tag == VarintTag(v1::Chunk::kOffsetFieldNumber)) {
    uint64_t offset = 0;
    if (!input.ReadVarint64(&offset)) return std::nullopt;
    heading.offset = static_cast<int64_t>(offset);
    tag = input.ReadTag();
  }
  if (tag != BytesTag(v1::Chunk::kDataFieldNumber) || !fills_the_rest()) return std::nullopt;
  heading.data_bytes = length;
  return heading;
}

}  // namespace halfpipe
