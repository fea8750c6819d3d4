// What a job leaves for the next job of its plan.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/base/mutex.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/cuda/driver/context.h"
#include "kernels/cuda/driver/graph_cache.h"

namespace halfpipe::cuda {

// The two stay together because the graphs hold addresses in the block: with the same block, few
// of their nodes need a patch.
struct Replay {
  // The joint flights of a cohort have launches of their own, and no block.
  enum class User : uint8_t { kJob, kCohort };

  Replay(Context& context, std::weak_ptr<const Plan> base, User user)
      : base(std::move(base)), user(user), graphs(context) {}

  // The plan, or the one that it was resized from.
  const std::weak_ptr<const Plan> base;
  const User user;
  // The job's temporaries. Its contents mean nothing to the next job.
  DeviceMemory block;
  GraphCache graphs;
};

// The replays that no job is using. The least recently used goes first. Thread-safe.
class ReplayCache {
 public:
  ReplayCache(Context& context, int64_t limit_bytes)
      : context_(context), limit_bytes_(limit_bytes) {}

  // An empty one if none is idle.
  std::unique_ptr<Replay> Take(const std::shared_ptr<const Plan>& plan, Replay::User user);
  // All work that uses the replay must have ended.
  void Return(std::unique_ptr<Replay> replay);
  // Returns false if there is none.
  bool DropOldest();

  // The part of Context::used_bytes() that is here.
  int64_t block_bytes() const { return block_bytes_; }

 private:
  std::unique_ptr<Replay> Remove(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Context& context_;
  const int64_t limit_bytes_;
  Mutex mutex_;
  std::vector<std::unique_ptr<Replay>> oldest_first_ ABSL_GUARDED_BY(mutex_);
  int64_t graph_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<int64_t> block_bytes_ = 0;
};

}  // namespace halfpipe::cuda
