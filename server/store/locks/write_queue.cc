#include "server/store/locks/write_queue.h"

#include <utility>

namespace halfpipe {

WriteQueue::Place::Place(WriteQueue& queue, const std::vector<std::string>& names) : queue_(queue) {
  positions_.reserve(names.size());
  const MutexLock lock(queue_.mutex_);
  for (const std::string& name : names) {
    const Lines::iterator entry = queue_.lines_.try_emplace(name).first;
    Line& line = entry->second;
    if (!line.empty()) ++waits_;
    positions_.emplace_back(entry, line.insert(line.end(), this));
  }
}

WriteQueue::Place::~Place() {
  std::vector<std::function<void()>> due;
  MutexLock lock(queue_.mutex_);
  for (const auto& [entry, position] : positions_) {
    Line& line = entry->second;
    const bool was_first = position == line.begin();
    line.erase(position);
    if (line.empty()) {
      queue_.lines_.erase(entry);
    } else if (was_first) {
      Place& next = *line.front();
      next.queue_.mutex_.AssumeHeld();  // it is the same queue
      if (--next.waits_ == 0 && next.notify_) due.push_back(std::exchange(next.notify_, nullptr));
    }
  }
  lock.Unlock();
  for (const std::function<void()>& notify : due) notify();
}

bool WriteQueue::Place::has_turn() const {
  const MutexLock lock(queue_.mutex_);
  return waits_ == 0;
}

void WriteQueue::Place::OnTurn(std::function<void()> notify) {
  MutexLock lock(queue_.mutex_);
  if (waits_ > 0) {
    notify_ = std::move(notify);
    return;
  }
  lock.Unlock();
  notify();
}

void WriteQueue::Place::MakeExclusive() {
  const MutexLock lock(queue_.mutex_);
  is_exclusive_ = true;
}

bool WriteQueue::IsHeldExclusively(const std::vector<std::string>& names) const {
  const MutexLock lock(mutex_);
  for (const std::string& name : names) {
    const auto entry = lines_.find(name);
    if (entry == lines_.end()) continue;
    const Place& first = *entry->second.front();
    first.queue_.mutex_.AssumeHeld();  // it is this queue
    if (first.is_exclusive_) return true;
  }
  return false;
}

}  // namespace halfpipe
