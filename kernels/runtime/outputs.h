// Takes a job's outputs from its runner and its arguments, as pieces to stream or tensors to keep.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

// The const methods may be called concurrently, and the others only alone.
class Outputs {
 public:
  // `job` outlives this.
  explicit Outputs(const Job& job);

  bool StreamsFrom(int stage) const { return streamed_.contains(stage); }
  // Outputs that are written in order leave band by band, and the others when their stage ends.
  absl::Status Fetch(Runner& runner, const Band& band, bool in_order, int worker,
                     std::vector<Piece>& pieces) const;
  // After the last stage. `runner` may be null if there were no stages.
  absl::Status Collect(Runner* runner, std::vector<Piece>& pieces);

  // A streamed output that is an interleaved argument is not among Collect()'s pieces. It is copied
  // to row-major order one piece at a time, as fast as it is read.
  bool has_more_to_copy() const { return !copies_.empty(); }
  absl::StatusOr<Piece> CopyPiece();

  const TensorHandle& kept(int output) const { return kept_[output]; }

 private:
  struct Copy {
    int output = 0;
    HostBytes bytes;
    int64_t next = 0;  // element
  };

  absl::StatusOr<TensorHandle> Keep(Runner* runner, const Plan::Output& output) const;
  absl::Status StreamInput(int output, std::vector<Piece>& pieces);

  const Job& job_;
  const Plan& plan_;
  // By the stage that writes them last: the streamed buffers, each with the outputs that it backs.
  std::map<int, std::map<BufferId, std::vector<int>>> streamed_;
  std::vector<TensorHandle> kept_;
  std::vector<Copy> copies_;
};

}  // namespace halfpipe
