#include "server/rpc/run_stream.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

absl::Status OrderError() {
  return absl::InvalidArgumentError("a stream has `start` first, and then only chunks");
}

}  // namespace

RunStreamHandler::RunStreamHandler(Host& host, std::shared_ptr<Exchange> exchange)
    : Handler(host, std::move(exchange)),
      run_(host, this->exchange().caller()),
      uploads_(std::make_shared<Uploads>()) {}

std::shared_ptr<RunStreamHandler::Uploads> RunStreamHandler::uploads() {
  const MutexLock lock(mutex_);
  return uploads_;
}

absl::Status RunStreamHandler::OnMessage(Incoming message) {
  if (intake_ == Intake::kAwaitingStart) {
    intake_ = Intake::kPlanning;
    return Start(std::move(message));
  }
  HP_DCHECK(intake_ == Intake::kReceiving);
  if (const auto awaited = uploads()) HP_RETURN_IF_ERROR(AddChunk(std::move(message), *awaited));
  exchange().Read();
  return absl::OkStatus();
}

absl::Status RunStreamHandler::Start(Incoming message) {
  v1::RunStreamRequest first;
  HP_RETURN_IF_ERROR(message.ParseInto(first));
  if (!first.has_start()) return OrderError();
  run_.CountFor(first.start().program_name());
  if (first.start().as_values()) encoding_ = Encoding::kValues;
  is_profiled_ = first.start().profile();
  HP_ASSIGN_OR_RETURN(limit_, ReplyLimit::Of(first.start()));
  HP_ASSIGN_OR_RETURN(Request request,
                      TakeRequest(*first.mutable_start(), Delivery::kStream, host().programs));
  run_.call().Start(std::move(request), {shared_from_this(), this});
  return absl::OkStatus();
}

int64_t RunStreamHandler::MessageBytes() {
  return std::min(host().max_message_bytes, limit_.bytes());
}

absl::Status RunStreamHandler::PrepareForProfile() {
  const std::shared_ptr<const CallProfile> profile = run_.call().stats().profile;
  if (BareStatsBytes(*profile) > MessageBytes()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the profile would take ", BareStatsBytes(*profile), " bytes, but a message may take ",
        MessageBytes(), ", the lower of `max_reply_bytes` and --max_message_size"));
  }
  HP_ASSIGN_OR_RETURN(Reservation charge,
                      host().engine.budget().Reserve(2 * FullStatsBytes(*profile), "the reply"));
  stats_charge_ = std::make_shared<Reservation>(std::move(charge));
  return absl::OkStatus();
}

absl::Status RunStreamHandler::OnPlanned(const std::vector<Call::Output>& outputs,
                                         Call::Effect effect) {
  if (is_profiled_) HP_RETURN_IF_ERROR(PrepareForProfile());
  // The call is running again, with the header that was sent.
  if (intake_ == Intake::kClosed) return absl::OkStatus();
  v1::RunStreamResponse reply;
  v1::OutputHeader& header = *reply.mutable_header();
  for (const Call::Output& output : outputs) {
    EncodeInfo(output.name, output.type, *header.add_outputs());
    output_names_[output.index] = output.name;
  }
  header_ = Outgoing(reply);
  HP_RETURN_IF_ERROR(limit_.Check(header_.size(), effect));
  if (encoding_ == Encoding::kData) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(Reservation charge,
                      host().engine.budget().Reserve(2 * kChunkBytes, "the reply"));
  values_charge_ = std::make_shared<Reservation>(std::move(charge));
  return absl::OkStatus();
}

void RunStreamHandler::OnAdmitted(const std::map<std::string, Tensor>& room) {
  if (const auto awaited = uploads()) {
    for (const auto& [name, tensor] : room) awaited->try_emplace(name, name, tensor);
  }
  HP_DCHECK(intake_ == Intake::kPlanning);
  intake_ = Intake::kReceiving;
  exchange().Write(std::move(header_));
  exchange().Read();
}

absl::Status RunStreamHandler::AddChunk(Incoming message, Uploads& uploads) {
  const std::optional<ChunkHeading> heading = PeekChunk(message);
  auto upload = heading ? uploads.find(heading->name) : uploads.end();
  if (upload != uploads.end()) {
    HP_RETURN_IF_ERROR(upload->second.Add(heading->offset, heading->data_bytes, [&](std::byte* to) {
      message.CopyLastBytes(heading->data_bytes, to);
    }));
  } else {
    v1::RunStreamRequest parsed;
    HP_RETURN_IF_ERROR(message.ParseInto(parsed));
    if (!parsed.has_chunk()) return OrderError();
    upload = uploads.find(parsed.chunk().name());
    if (upload == uploads.end()) return UnexpectedChunkError(parsed.chunk());
    HP_RETURN_IF_ERROR(upload->second.Add(parsed.chunk()));
  }
  run_.call().InputArrived(upload->first, upload->second.arrived());
  return absl::OkStatus();
}

absl::Status RunStreamHandler::OnClosed() {
  if (intake_ == Intake::kAwaitingStart) return OrderError();
  HP_DCHECK(intake_ == Intake::kReceiving);
  if (const auto awaited = uploads()) {
    for (const auto& [name, upload] : *awaited) HP_RETURN_IF_ERROR(upload.CheckComplete());
  }
  intake_ = Intake::kClosed;
  WakeWriter();
  return absl::OkStatus();
}

void RunStreamHandler::OnComputed(const absl::Status& status) {
  if (!status.ok()) return exchange().Finish(status);
  computed_ = true;
  WakeWriter();
}

void RunStreamHandler::OnHealthChanged() {
  // A stream that has not sent `start` must not hold up the drain.
  if (intake_ == Intake::kAwaitingStart && host().phase == Phase::kDraining) {
    exchange().Finish(host().CheckPhase());
  }
}

void RunStreamHandler::OnEnded(const absl::Status& status) {
  std::shared_ptr<Uploads> uploads;  // destroyed outside the lock
  {
    const MutexLock lock(mutex_);
    uploads.swap(uploads_);
  }
  run_.End(status);
}

void RunStreamHandler::WakeWriter() {
  {
    const MutexLock lock(mutex_);
    if (writer_ != Writer::kIdle) {
      writer_ = Writer::kWoken;
      return;
    }
    writer_ = Writer::kActive;
  }
  WriteNext();
}

void RunStreamHandler::OnWritten() { WriteNext(); }

void RunStreamHandler::WriteNext() {
  while (!piece_) {
    // Test for the end before taking a piece. In the other order, a last piece that came between
    // the two would be lost.
    const bool is_over = computed_ && intake_ == Intake::kClosed;
    piece_ = run_.call().TakePiece();
    if (piece_) break;
    if (is_over) return run_.call().Commit({shared_from_this(), this});
    const MutexLock lock(mutex_);
    HP_DCHECK(writer_ != Writer::kIdle);
    writer_ = writer_ == Writer::kWoken ? Writer::kActive : Writer::kIdle;
    if (writer_ == Writer::kIdle) return;
  }
  WriteChunk();
}

void RunStreamHandler::WriteChunk() {
  const std::string& name = output_names_.at(piece_->output);
  const int64_t room =
      std::min<int64_t>(kChunkBytes, MessageBytes() - kOutputFramingBytes - std::ssize(name));
  const int64_t element_bytes =
      encoding_ == Encoding::kData ? SizeOf(piece_->elements.dtype()) : int64_t{sizeof(double)};
  const int64_t left = piece_->elements.elements();
  const int64_t count = std::clamp<int64_t>(room / element_bytes, 1, left);

  v1::RunStreamResponse reply;
  v1::Chunk& chunk = *reply.mutable_chunk();
  chunk.set_name(name);
  chunk.set_offset(piece_->offset);
  Tensor elements = piece_->elements.Slice(0, {count});
  if (count == left) {
    piece_.reset();
  } else {
    piece_->elements = piece_->elements.Slice(count, {left - count});
    piece_->offset += count;
  }

  if (encoding_ == Encoding::kValues) {
    return RunAside(count * element_bytes,
                    [this, reply = std::move(reply), elements = std::move(elements)]() mutable {
                      return WriteValues(reply, std::exchange(elements, {}));
                    });
  }
  Outgoing fields(chunk);
  fields.AddField(v1::Chunk::kDataFieldNumber, std::move(elements));
  Outgoing message;
  message.AddField(v1::RunStreamResponse::kChunkFieldNumber, std::move(fields));
  exchange().Write(std::move(message));
}

absl::Status RunStreamHandler::WriteValues(v1::RunStreamResponse& reply, const Tensor& elements) {
  v1::Tensor encoded;
  HP_RETURN_IF_ERROR(EncodeTensor(reply.chunk().name(), elements, Encoding::kValues, encoded));
  reply.mutable_chunk()->mutable_values()->Swap(encoded.mutable_values());
  Outgoing message(reply);
  message.charge() = values_charge_;
  exchange().Write(std::move(message));
  return absl::OkStatus();
}

void RunStreamHandler::OnRerun() {
  // The writer called Commit(), and did not go idle. OnComputed() will wake it to do so again.
  computed_ = false;
  const MutexLock lock(mutex_);
  writer_ = Writer::kIdle;
}

void RunStreamHandler::OnCommitted(const absl::Status& status) {
  if (!status.ok()) return exchange().Finish(status);
  v1::RunStreamResponse reply;
  EncodeStats(run_.call().stats(), MessageBytes(), *reply.mutable_stats());
  Outgoing message(reply);
  message.charge() = std::move(stats_charge_);
  exchange().Reply(std::move(message));
}

}  // namespace halfpipe
