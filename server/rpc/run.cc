#include "server/rpc/run.h"

#include <climits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "proto/rpc.h"
#include "server/memory/byte_size.h"
#include "server/rpc/compute_messages.h"

namespace halfpipe {
namespace {

// A larger reply is encoded on a background thread, because it would block a device's worker for
// longer than a tile of computation does.
constexpr int64_t kMostBytesOnWorker = 256 * kKiB;

class WholeRun final : public Call::Observer, public std::enable_shared_from_this<WholeRun> {
 public:
  WholeRun(Engine& engine, const Caller& caller, std::shared_ptr<Call> call,
           std::unique_ptr<ReplyFormat> format, bool is_profiled, Run::Done done)
      : engine_(engine),
        caller_(caller),
        call_(std::move(call)),
        format_(std::move(format)),
        is_profiled_(is_profiled),
        done_(std::move(done)) {}

  absl::Status OnPlanned(const std::vector<Call::Output>& outputs, Call::Effect effect) override {
    HP_ASSIGN_OR_RETURN(int64_t bytes, format_->Prepare(outputs, effect));
    if (is_profiled_) bytes += FullStatsBytes(*call_->stats().profile);
    // Twice the size, because the reply exists both as a protobuf message and serialized.
    HP_ASSIGN_OR_RETURN(charge_, engine_.budget().Reserve(2 * bytes, "the reply"));
    return absl::OkStatus();
  }

  void OnComputed(const absl::Status& status) override {
    if (!status.ok() || charge_.bytes() <= kMostBytesOnWorker) return Conclude(status);
    engine_.RunAside(caller_, charge_.bytes(), /*admitted=*/true,
                     [self = shared_from_this()](const absl::Status& go) { self->Conclude(go); });
  }

  void OnCommitted(const absl::Status& status) override {
    if (!status.ok()) return Fail(status);
    Outgoing reply = std::exchange(reply_, {});
    reply.charge() = std::make_shared<Reservation>(charge_.Split(reply.own_bytes()));
    charge_ = {};
    done_(std::move(reply));
  }

  void OnRerun() override {
    reply_ = {};
    charge_ = {};
  }

 private:
  void Conclude(absl::Status status) {
    if (status.ok()) status = Encode();
    if (!status.ok()) return Fail(status);
    call_->Commit(shared_from_this());
  }

  absl::Status Encode() {
    HP_ASSIGN_OR_RETURN(std::vector<Tensor> outputs, call_->TakeOutputs());
    HP_ASSIGN_OR_RETURN(reply_, format_->Encode(std::move(outputs), call_->stats()));
    return absl::OkStatus();
  }

  void Fail(const absl::Status& status) {
    reply_ = {};
    charge_ = {};
    done_(status);
  }

  Engine& engine_;
  const Caller caller_;
  const std::shared_ptr<Call> call_;
  const std::unique_ptr<ReplyFormat> format_;
  const bool is_profiled_;
  const Run::Done done_;
  Reservation charge_;
  Outgoing reply_;  // while the call is being committed
};

}  // namespace

Run::Run(Host& host, const Caller& caller)
    : host_(host), caller_(caller), call_(std::make_shared<Call>(host.engine, caller)) {}

void Run::CountFor(const std::string& program_name) {
  // A program is named after its file, so a longer name is none, and is not worth keeping.
  if (program_name.empty() || program_name.size() > NAME_MAX) return;
  const MutexLock lock(mutex_);
  program_name_ = program_name;
}

void Run::StartWhole(Request request, std::unique_ptr<ReplyFormat> format, Done done) {
  auto observer = std::make_shared<WholeRun>(host_.engine, caller_, call_, std::move(format),
                                             request.profile, std::move(done));
  call_->Start(std::move(request), std::move(observer));
}

void Run::End(const absl::Status& status) {
  if (ended_.exchange(true)) return;
  if (!status.ok()) call_->Cancel(status);
  const double seconds = Now() - start_time_;
  host_.metrics.CountRun(status.code(), call_->stats(), seconds);
  const MutexLock lock(mutex_);
  if (program_name_.empty()) return;
  host_.metrics.programs().CountRun(program_name_, status.code(), seconds);
}

WholeRunHandler::WholeRunHandler(Host& host, std::shared_ptr<Exchange> exchange)
    : Handler(host, std::move(exchange)), run_(host, this->exchange().caller()) {}

void WholeRunHandler::Start(Request request, std::unique_ptr<ReplyFormat> format) {
  run_.StartWhole(std::move(request), std::move(format),
                  [this, self = shared_from_this()](absl::StatusOr<Outgoing> reply) {
                    if (!reply.ok()) return exchange().Finish(reply.status());
                    exchange().Reply(*std::move(reply));
                  });
}

absl::Status CheckReplySize(const Host& host, int64_t bytes, absl::string_view stream_advice) {
  if (bytes <= host.max_message_bytes) return absl::OkStatus();
  const absl::Status error = absl::ResourceExhaustedError(
      absl::StrCat("the reply would take ", FormatBytes(bytes), ", but --max_message_size is ",
                   FormatBytes(host.max_message_bytes), stream_advice));
  return stream_advice.empty() ? error : AdviseStream(error);
}

}  // namespace halfpipe
