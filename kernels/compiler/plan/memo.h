// Values derived from an immutable object, kept beside it so that they die with it.
#pragma once

#include <map>
#include <memory>
#include <utility>

#include "kernels/base/mutex.h"

namespace halfpipe {

// Thread-safe. Values are keyed by their owner's address, and an owner must always use the same
// `T`.
class Memo {
 public:
  // `make` returns a shared_ptr<const T> and runs outside the lock, so racing callers may each run
  // it; all then get the first result. A null one is returned, but not kept.
  template <typename T, typename Make>
  std::shared_ptr<const T> GetOrMake(const void* owner, Make make) const {
    State& state = *state_;
    MutexLock lock(state.mutex);
    if (const auto found = state.values.find(owner); found != state.values.end()) {
      return std::static_pointer_cast<const T>(found->second);
    }
    lock.Unlock();
    const std::shared_ptr<const T> made = make();
    if (made == nullptr) return nullptr;
    lock.Lock();
    return std::static_pointer_cast<const T>(state.values.try_emplace(owner, made).first->second);
  }

 private:
  // On the heap, so that the object that holds the memo can be moved.
  struct State {
    Mutex mutex;
    std::map<const void*, std::shared_ptr<const void>> values ABSL_GUARDED_BY(mutex);
  };
  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace halfpipe
