// Conversion between the messages of halfpipe.v1 and the engine's types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/v1/compute.pb.h"
#include "server/engine/call.h"
#include "server/engine/request.h"
#include "server/programs/programs.h"
#include "server/rpc/message.h"

namespace halfpipe {

// These take the elements out of `message`. With Delivery::kStream, an input may have
// only a type.
absl::StatusOr<Request> TakeRequest(v1::RunRequest& message, Delivery delivery,
                                    const Programs& programs);
absl::StatusOr<Request> TakeRequest(v1::ExplainRequest& message, const Programs& programs);

// The largest message that a caller can receive. A larger reply fails in the client, which may then
// retry, so the server must refuse such a call before it stores anything.
class ReplyLimit {
 public:
  static absl::StatusOr<ReplyLimit> Of(const v1::RunRequest& message);
  ReplyLimit() = default;

  int64_t bytes() const;
  // RESOURCE_EXHAUSTED if a call with `effect` must not send a message of `reply_bytes`. Where the
  // request states no limit, only a call that is unsafe to repeat is held to gRPC's default.
  absl::Status Check(int64_t reply_bytes, Call::Effect effect) const;

 private:
  explicit ReplyLimit(int64_t stated_bytes) : stated_bytes_(stated_bytes) {}

  int64_t stated_bytes_ = 0;
};

// A profile's descriptions are cut short if the message would otherwise pass `max_bytes`.
void EncodeStats(const Call::Stats& stats, int64_t max_bytes, v1::RunStats& message);
// Upper bounds on the size of RunStats with this profile: with no descriptions, and with them.
int64_t BareStatsBytes(const CallProfile& profile);
int64_t FullStatsBytes(const CallProfile& profile);

struct ChunkHeading {
  std::string name;
  int64_t offset = 0;
  int64_t data_bytes = 0;
};
// Reads the fields before a chunk's `data`, so that the data can be copied straight into its
// tensor. Returns nothing unless the RunStreamRequest is a chunk in protobuf's usual field order,
// with `data` last; any other message must be parsed in full.
std::optional<ChunkHeading> PeekChunk(const Incoming& message);

}  // namespace halfpipe
