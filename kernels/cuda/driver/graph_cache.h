// Replays the runs of launches that a plan repeats from job to job, as CUDA graphs.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/driver/stream.h"

namespace halfpipe::cuda {

// A run matches one of an earlier job if it has the same place in its job and the same kernels.
// Grids and parameters may differ, and are patched into the graph. So nothing here depends on the
// jobs being alike, except for speed. One thread uses it at a time.
class GraphCache {
 public:
  explicit GraphCache(Context& context);
  ~GraphCache();

  void BeginJob();
  // How many launches the next run should have at most. The first runs of a job are short, so that
  // the GPU starts while the host is still recording.
  int64_t run_length() const;
  // Queues the run as a graph. Returns false, and queues nothing, if the run is short or new, or if
  // there is no room for its graph.
  absl::StatusOr<bool> Launch(const LaunchRun& run, CUstream stream);

  // Roughly the memory that the driver holds for the graphs, and for the kernels that they keep
  // loaded, which the cache of kernels may have evicted.
  int64_t bytes() const;

 private:
  class Graph;
  using Key = std::pair<int64_t, std::vector<const Kernel*>>;
  struct Entry {
    std::unique_ptr<Graph> graph;  // null until the run comes a second time
    int64_t last_job = 0;
  };

  void CountKernels(const Key& key);

  Context& context_;
  absl::flat_hash_map<Key, Entry> entries_;
  int64_t launches_ = 0;                        // of all entries
  absl::flat_hash_set<const Kernel*> counted_;  // in `kernel_bytes_`
  int64_t kernel_bytes_ = 0;
  bool is_full_ = false;
  int64_t job_ = 0;
  int64_t runs_in_job_ = 0;
};

}  // namespace halfpipe::cuda
