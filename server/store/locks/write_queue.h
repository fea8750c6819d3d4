// The order in which calls may replace the tensors that they read.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/base/mutex.h"

namespace halfpipe {

// One first-come, first-served line for each name. A writer joins the lines of all its names at
// once, so no two writers can wait for each other. The queue only spares writers wasted work: the
// store's compare-and-swap is what keeps an update from being lost. Thread-safe.
class WriteQueue {
 public:
  // A writer's place in its lines, which it leaves when this is destroyed.
  class Place {
   public:
    // `names` are distinct. `queue` outlives the place.
    Place(WriteQueue& queue, const std::vector<std::string>& names);
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place();

    // Whether it is first in all its lines. It then stays so.
    bool has_turn() const;
    // Calls `notify` once it has its turn: here, or in the thread of the writer before it, with no
    // lock held. `notify` must be brief.
    void OnTurn(std::function<void()> notify);
    // Asks writers that do not read these names, and so would not otherwise join, to join too.
    void MakeExclusive();

   private:
    friend class WriteQueue;
    using Line = std::list<Place*>;
    using Lines = std::map<std::string, Line>;

    WriteQueue& queue_;
    std::vector<std::pair<Lines::iterator, Line::iterator>> positions_;
    // How many of its lines it is not first in.
    int waits_ ABSL_GUARDED_BY(queue_.mutex_) = 0;
    bool is_exclusive_ ABSL_GUARDED_BY(queue_.mutex_) = false;
    std::function<void()> notify_ ABSL_GUARDED_BY(queue_.mutex_);
  };

  // Whether the first writer in the line of any of `names` is exclusive.
  bool IsHeldExclusively(const std::vector<std::string>& names) const;

 private:
  mutable Mutex mutex_;
  Place::Lines lines_ ABSL_GUARDED_BY(mutex_);  // none is empty
};

}  // namespace halfpipe
