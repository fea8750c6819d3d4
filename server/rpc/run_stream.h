// ComputeService.RunStream.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "proto/convert.h"
#include "server/rpc/compute_messages.h"
#include "server/rpc/exchange.h"
#include "server/rpc/run.h"

namespace halfpipe {

// Reading and writing go on independently, each with one message under way. Reading never waits
// for the computation, whose inputs have their room; the computation waits for its pieces to be
// written.
class RunStreamHandler final : public Handler, public Call::Observer {
 public:
  RunStreamHandler(Host& host, std::shared_ptr<Exchange> exchange);

 private:
  using Uploads = std::map<std::string, ChunkAssembler>;

  absl::Status OnMessage(Incoming message) override;
  absl::Status OnClosed() override;
  bool admitted() const override { return admitted_; }
  void OnWritten() override;
  void OnHealthChanged() override;
  void OnEnded(const absl::Status& status) override;

  absl::Status OnPlanned(const std::vector<Call::Output>& outputs, Call::Effect effect) override;
  void OnAdmitted(const std::map<std::string, Tensor>& room) override;
  void OnPieceReady() override { Pump(); }
  void OnComputed(const absl::Status& status) override;

  absl::Status Start(Incoming message);
  absl::Status AddChunk(Incoming message, Uploads& uploads);
  std::shared_ptr<Uploads> uploads();

  // Makes this thread the writer, unless there is one.
  void Pump();
  // The writer's steps. Its part ends when it finds nothing to write.
  void WriteNext();
  void WriteChunk();
  absl::Status WriteValues(v1::RunStreamResponse& reply, const Tensor& elements);
  void Conclude();

  Run run_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> admitted_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> computed_ = false;
  Encoding encoding_ = Encoding::kData;
  ReplyLimit limit_;
  std::map<int, std::string> output_names_;
  Outgoing header_;
  std::shared_ptr<const Reservation> values_charge_;  // for the one chunk that is being written
  // The writer's: what is left of the piece that it is sending.
  std::optional<Piece> piece_;

  std::mutex mutex_;
  std::shared_ptr<Uploads> uploads_;  // null once the call has ended
  bool has_writer_ = true;            // the header comes first
  bool has_news_ = false;
};

}  // namespace halfpipe
