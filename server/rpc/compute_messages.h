// Between the messages of halfpipe.v1 and the engine's terms.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "halfpipe/v1/compute.pb.h"
#include "server/rpc/message.h"
#include "server/schedule/call.h"
#include "server/schedule/request.h"
#include "server/store/programs.h"

namespace halfpipe {

// These take the elements out of `message`. With Delivery::kStream, an input may have
// only a type.
absl::StatusOr<Request> TakeRequest(v1::RunRequest& message, Delivery delivery,
                                    const Programs& programs);
absl::StatusOr<Request> TakeRequest(v1::ExplainRequest& message, const Programs& programs);

void EncodeStats(const Call::Stats& stats, v1::RunStats& message);

struct ChunkHeading {
  std::string name;
  int64_t offset = 0;
  int64_t data_bytes = 0;
};
// Set if the RunStreamRequest is a chunk that ends with its `data`, as protobuf writes one. Any
// other must be parsed.
std::optional<ChunkHeading> PeekChunk(const Incoming& message);

}  // namespace halfpipe
