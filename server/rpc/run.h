// A run of a program for one request, whatever protocol it came by.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/engine/call.h"
#include "server/rpc/exchange.h"

namespace halfpipe {

// How a protocol sends all outputs in one message.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  // Called before anything is computed, so that a reply that could not be sent is refused early.
  // Returns how many bytes Encode() will allocate, as Outgoing::own_bytes() counts them. If a call
  // that stores runs again, both are called again.
  virtual absl::StatusOr<int64_t> Prepare(const std::vector<Call::Output>& outputs,
                                          Call::Effect effect) = 0;
  // `tensors` are in the order of Prepare(). After an error nothing is stored.
  virtual absl::StatusOr<Outgoing> Encode(std::vector<Tensor> tensors,
                                          const Call::Stats& stats) = 0;
};

// A Call whose outcome and duration are recorded in the metrics. Thread-safe.
class Run {
 public:
  using Done = std::function<void(absl::StatusOr<Outgoing>)>;

  Run(Host& host, const Caller& caller);

  Call& call() const { return *call_; }
  // The run also counts in this named program's metrics, if there is such a program.
  void CountFor(const std::string& program_name);
  // For a request with whole inputs. Calls `done` once, after storing what was to be stored.
  void StartWhole(Request request, std::unique_ptr<ReplyFormat> format, Done done);
  // Records the outcome, and cancels the call unless `status` is OK. Only the first End() counts.
  void End(const absl::Status& status);

 private:
  Host& host_;
  const Caller caller_;
  const std::shared_ptr<Call> call_;
  const double start_time_ = Now();
  std::atomic<bool> ended_ = false;
  Mutex mutex_;
  std::string program_name_ ABSL_GUARDED_BY(mutex_);
};

// For a method whose one request is a run, and whose one reply has all its outputs.
class WholeRunHandler : public Handler {
 public:
  WholeRunHandler(Host& host, std::shared_ptr<Exchange> exchange);

  void OnEnded(const absl::Status& status) final { run_.End(status); }

 protected:
  Run& run() { return run_; }
  void Start(Request request, std::unique_ptr<ReplyFormat> format);

 private:
  Run run_;
};

// An upper bound on the wire size of one output's dtype, shape and field headers.
inline constexpr int64_t kOutputFramingBytes = 128;
// RESOURCE_EXHAUSTED if a reply of `bytes` is above --max_message_size. Before anything is stored,
// pass `stream_advice`: it ends the error's text, and the error is marked with AdviseStream().
absl::Status CheckReplySize(const Host& host, int64_t bytes, absl::string_view stream_advice = "");

}  // namespace halfpipe
