// Running a program on one replica, by whichever method suits its sizes.
#pragma once

#include "absl/status/statusor.h"
#include "client/router.h"
#include "halfpipe/client.h"

namespace halfpipe {

struct RunCall {
  const Program& program;
  const Inputs& inputs;
  const RunOptions& options;
  Effect effect = Effect::kReads;
  // Stream even if the inputs are small.
  bool expects_large_reply = false;
  // In place of the program, which is then empty.
  std::string read_prefix;
};

absl::StatusOr<Outputs> RunForOutputs(Router& router, const RunCall& call);
absl::StatusOr<StreamedOutputs> RunForChunks(Router& router, const RunCall& call,
                                             const ChunkCallback& on_chunk);

// Refuses text that is not UTF-8 and empty resident names, which a request cannot express.
absl::Status CheckRequest(const Program& program, const Inputs& inputs);

}  // namespace halfpipe
