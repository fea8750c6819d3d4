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

  // An output that is an interleaved argument takes more work after Collect(), and after the runner
  // has let go of it. One that is streamed is copied to row-major order a piece at a time, as fast
  // as it is read. One that is downloaded whole is converted back in place, unless others are
  // reading it.
  bool has_more_to_convert() const { return !copies_.empty() || !restores_.empty(); }
  absl::Status ConvertSome(std::vector<Piece>& pieces);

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
  std::vector<TensorHandle> restores_;
};

}  // namespace halfpipe
