// Batching by step: jobs that advance together, so that they share each pass over a weight.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/base/mutex.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/meeting.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

// Each member keeps its own plan, memory, results and errors. It runs, side by side with the
// others, until it stops before a product with a resident weight. When all have stopped, those at
// the same weight take one joint pass, and go on. Any worker may work for any member. Thread-safe.
class Cohort {
 public:
  struct Member {
    std::shared_ptr<Execution> execution;
    // Called once, with no lock held, when the job leaves: it has finished, or it waits for its
    // caller, which must hold up no other. From then on its owner runs its tiles.
    std::function<void()> left;
  };

  // `runnable` is called, with no lock held, when there is work again after RunTile() found none.
  // `device` is that of all members.
  Cohort(Device& device, std::function<void()> runnable);

  // A late member runs alone until it has caught up. It fires no event.
  void Add(Member member);

  // As for a JobProgress. It gives kFinished while there are no members, and never waits for a
  // caller.
  TileResult RunTile(int worker);
  // Works only towards the end of one member, which is cancelled or has failed, and so may go
  // before all other tasks. On kWaitingForCaller, its `runnable` event or Member::left follows.
  TileResult End(Execution& member, int worker);
  bool worth_a_turn() const { return !starved_; }
  // Whether it has only ever had one member. That never stops, so its owner may run its tiles
  // directly, which is quicker, until it has finished or waits for its caller.
  bool is_solo() const { return joined_ == 1; }
  // To be called on each member's `runnable` event, and when a member is cancelled.
  void NoteWork();

 private:
  struct Entry : Member {
    explicit Entry(Member member) : Member(std::move(member)) {}

    std::atomic<int> workers = 0;  // how many are in its RunTile()
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;

  // All but the first unlock the mutex.
  void Publish(std::unique_ptr<Meeting> meeting) ABSL_LOCKS_EXCLUDED(mutex_);
  TileResult RunMember(std::shared_ptr<Entry> entry, int worker) ABSL_UNLOCK_FUNCTION(mutex_);
  TileResult RunJointTile(int worker) ABSL_UNLOCK_FUNCTION(mutex_);
  TileResult Dismiss(Entries::iterator entry) ABSL_UNLOCK_FUNCTION(mutex_);
  TileResult Wait() ABSL_UNLOCK_FUNCTION(mutex_);
  TileResult Meet() ABSL_UNLOCK_FUNCTION(mutex_);

  Device& device_;
  const int workers_;
  const std::function<void()> runnable_;
  // RunTile() has found no work, so `runnable_` is due when there is some.
  std::atomic<bool> starved_ = false;

  std::atomic<int> joined_ = 0;

  alignas(kCacheLineBytes) Mutex mutex_{Mutex::Waiting::kSpinFirst};
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  // From when a worker finds all members stopped until the meeting has ended.
  bool is_meeting_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<Meeting> meeting_ ABSL_GUARDED_BY(mutex_);  // null between its passes
};

}  // namespace halfpipe
