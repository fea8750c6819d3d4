// Values derived from an immutable object, kept beside it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace halfpipe {

// Thread-safe. Each owner, named by its address, always stores the same type.
class Memo {
 public:
  // `make` returns a shared_ptr<const T> and runs outside the lock, so racing callers may each run
  // it; all then get the first result. A null one is returned, but not kept.
  template <typename T, typename Make>
  std::shared_ptr<const T> GetOrMake(const void* owner, Make make) const {
    {
      const std::lock_guard lock(state_->mutex);
      if (const auto found = state_->values.find(owner); found != state_->values.end()) {
        return std::static_pointer_cast<const T>(found->second);
      }
    }
    std::shared_ptr<const T> made = make();
    if (made == nullptr) return nullptr;
    const std::lock_guard lock(state_->mutex);
    return std::static_pointer_cast<const T>(
        state_->values.try_emplace(owner, std::move(made)).first->second);
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<const void*, std::shared_ptr<const void>> values;
  };
  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace halfpipe
