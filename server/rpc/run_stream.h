// ComputeService.RunStream.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/base/mutex.h"
#include "proto/convert.h"
#include "server/rpc/compute_messages.h"
#include "server/rpc/exchange.h"
#include "server/rpc/run.h"

namespace halfpipe {

// Reading and writing are independent, each with one message in flight. Reading never waits for the
// computation, because the inputs are allocated at admission. Writing applies backpressure: the
// computation waits for its pieces of output to be written.
class RunStreamHandler final : public Handler, public Call::Observer {
 public:
  RunStreamHandler(Host& host, std::shared_ptr<Exchange> exchange);

 private:
  using Uploads = std::map<std::string, ChunkAssembler>;

  // How far the client's side of the stream has come, in order.
  enum class Intake : uint8_t {
    kAwaitingStart,
    kPlanning,   // `start` has arrived; nothing more is read until the call is admitted
    kReceiving,  // the call is admitted, and its chunks are being read
    kClosed,     // the client has half-closed, with every input complete
  };
  // The writer is a role that one thread at a time holds, and that lasts while a write is in
  // flight.
  enum class Writer : uint8_t {
    kIdle,
    kActive,
    kWoken,  // active, and must look for work once more before it goes idle
  };

  absl::Status OnMessage(Incoming message) override;
  absl::Status OnClosed() override;
  bool admitted() const override { return intake_ >= Intake::kReceiving; }
  void OnWritten() override;
  void OnHealthChanged() override;
  void OnEnded(const absl::Status& status) override;

  absl::Status OnPlanned(const std::vector<Call::Output>& outputs, Call::Effect effect) override;
  void OnAdmitted(const std::map<std::string, Tensor>& room) override;
  void OnPieceReady() override { WakeWriter(); }
  void OnComputed(const absl::Status& status) override;
  void OnCommitted(const absl::Status& status) override;
  void OnRerun() override;

  absl::Status Start(Incoming message);
  // Checks that the last message can hold the profile, and reserves its memory.
  absl::Status PrepareForProfile();
  int64_t MessageBytes();
  absl::Status AddChunk(Incoming message, Uploads& uploads);
  std::shared_ptr<Uploads> uploads();

  // Makes this thread the writer, or tells the active writer that there is more to do.
  void WakeWriter();
  // Only the writer calls these. It goes idle when WriteNext() finds nothing to write.
  void WriteNext();
  void WriteChunk();
  absl::Status WriteValues(v1::RunStreamResponse& reply, const Tensor& elements);

  Run run_;
  std::atomic<Intake> intake_ = Intake::kAwaitingStart;
  std::atomic<bool> computed_ = false;
  Encoding encoding_ = Encoding::kData;
  ReplyLimit limit_;
  bool is_profiled_ = false;
  std::shared_ptr<const Reservation> stats_charge_;  // only for a profile
  std::map<int, std::string> output_names_;
  Outgoing header_;
  std::shared_ptr<const Reservation> values_charge_;  // for the one chunk that is being written
  // The unsent rest of the current piece. Only the writer uses it.
  std::optional<Piece> piece_;

  Mutex mutex_;
  std::shared_ptr<Uploads> uploads_ ABSL_GUARDED_BY(mutex_);  // null once the call has ended
  // It starts active, so that no chunk is written before OnAdmitted() has written the header.
  Writer writer_ ABSL_GUARDED_BY(mutex_) = Writer::kActive;
};

}  // namespace halfpipe
