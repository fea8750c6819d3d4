// The threads that compile programs, arranged so that long compiles do not hold up short ones.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "server/schedule/caller.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {

// A multilevel feedback queue. A compile's length cannot be predicted, and it cannot be suspended,
// so each starts on the first level, which allows a few milliseconds. One that needs more may carry
// on in place while that leaves half of the level's threads free. Otherwise it is abandoned, and
// starts again on the next level, which allows longer. Thread-safe.
class CompileQueue {
 public:
  // Called about once a millisecond during a compile. An error must end the compile.
  using Checkpoint = std::function<absl::Status()>;
  struct Work {
    Caller caller;
    // Compiles and uses the plan. It is called again later if the checkpoint stopped it.
    std::function<absl::Status(const Checkpoint&)> attempt;
    // Called once, unless an attempt returns OK.
    std::function<void(absl::Status)> on_error;
    // If set, it is given each attempt's task just before that is queued, so that the caller can
    // cancel it later. An error ends the work.
    std::function<absl::Status(std::shared_ptr<Task>, WorkerPool&)> on_queued;
  };

  CompileQueue(int threads_per_level, int max_queue);
  // Waits for all work to end.
  ~CompileQueue();

  void Submit(Work work) { Enqueue(std::move(work), 0); }
  bool empty() const;

 private:
  struct Level {
    Level(double seconds, int threads, int max_queue);

    const double allowed_seconds;      // of a thread's CPU time
    std::atomic<int> overrun_permits;  // how many more compiles may carry on past that time
    WorkerPool pool;
  };

  void Enqueue(Work work, size_t level);
  void Attempt(Work work, size_t level);

  std::array<std::optional<Level>, 4> levels_;
};

}  // namespace halfpipe
