#include "kernels/cuda/driver/replay_cache.h"

#include <utility>

namespace halfpipe::cuda {
namespace {

constexpr size_t kMostIdleReplays = 64;

}  // namespace

std::unique_ptr<Replay> ReplayCache::Remove(size_t index) {
  std::unique_ptr<Replay> replay = std::move(oldest_first_[index]);
  oldest_first_.erase(oldest_first_.begin() + static_cast<std::ptrdiff_t>(index));
  block_bytes_ -= replay->block.bytes();
  graph_bytes_ -= replay->graphs.bytes();
  return replay;
}

std::unique_ptr<Replay> ReplayCache::Take(const std::shared_ptr<const Plan>& plan,
                                          Replay::User user) {
  const std::shared_ptr<const Plan>& base = plan->base != nullptr ? plan->base : plan;
  const MutexLock lock(mutex_);
  for (size_t index = oldest_first_.size(); index-- > 0;) {
    if (oldest_first_[index]->user != user) continue;
    const std::weak_ptr<const Plan>& other = oldest_first_[index]->base;
    if (!other.owner_before(base) && !base.owner_before(other)) return Remove(index);
  }
  return std::make_unique<Replay>(context_, base, user);
}

void ReplayCache::Return(std::unique_ptr<Replay> replay) {
  // One that cannot fit must not push out all the others.
  if (replay->graphs.bytes() > limit_bytes_) return;
  if (replay->block.bytes() + replay->graphs.bytes() > limit_bytes_) replay->block = {};
  std::vector<std::unique_ptr<Replay>> dropped;  // destroyed once the lock is released
  const MutexLock lock(mutex_);
  for (size_t index = oldest_first_.size(); index-- > 0;) {
    if (oldest_first_[index]->base.expired()) dropped.push_back(Remove(index));
  }
  block_bytes_ += replay->block.bytes();
  graph_bytes_ += replay->graphs.bytes();
  oldest_first_.push_back(std::move(replay));
  while (oldest_first_.size() > kMostIdleReplays || block_bytes_ + graph_bytes_ > limit_bytes_) {
    dropped.push_back(Remove(0));
  }
}

bool ReplayCache::DropOldest() {
  std::unique_ptr<Replay> dropped;  // destroyed once the lock is released
  const MutexLock lock(mutex_);
  if (!oldest_first_.empty()) dropped = Remove(0);
  return dropped != nullptr;
}

}  // namespace halfpipe::cuda
