#include "kernels/runtime/cohort.h"

#include <optional>
#include <utility>

namespace halfpipe {

using Activity = Execution::Activity;

Cohort::Cohort(Device& device, std::function<void()> runnable)
    : device_(device), workers_(device.description().parallelism), runnable_(std::move(runnable)) {}

void Cohort::Add(Member member) {
  const MutexLock lock(mutex_);
  entries_.push_back(std::make_shared<Entry>(std::move(member)));
  ++joined_;
  if (entries_.size() == 1) return;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    entry->execution->StartStopping(static_cast<int>(entries_.size()));
  }
}

void Cohort::NoteWork() {
  if (starved_ && starved_.exchange(false)) runnable_();
}

TileResult Cohort::RunTile(int worker) {
  mutex_.Lock();
  if (entries_.empty()) {
    mutex_.Unlock();
    return TileResult::kFinished;
  }
  if (meeting_ != nullptr && meeting_->has_tile()) return RunJointTile(worker);

  // Each worker starts at its own part of the members, whose data is then in its cache. It prefers
  // a member that has no other worker.
  const int64_t count = std::ssize(entries_);
  const int64_t home = worker * count / workers_;
  std::shared_ptr<Entry>* best = nullptr;
  bool all_stopped = !is_meeting_;
  for (int64_t step = 0; step < count; ++step) {
    const auto entry = entries_.begin() + (home + step) % count;
    switch ((*entry)->execution->activity()) {
      case Activity::kHasWork:
        if ((*entry)->workers == 0) return RunMember(*entry, worker);
        if (best == nullptr || (*entry)->workers < (*best)->workers) best = &*entry;
        break;
      case Activity::kBusy:
        all_stopped = false;
        break;
      case Activity::kStopped:
        break;
      case Activity::kWaitingForCaller:
      case Activity::kFinished:
        return Dismiss(entry);
    }
  }
  if (best != nullptr) return RunMember(*best, worker);
  return all_stopped ? Meet() : Wait();
}

TileResult Cohort::End(Execution& member, int worker) {
  if (member.activity() == Activity::kHasWork) {
    member.RunTile(worker);
    return TileResult::kRan;
  }
  mutex_.Lock();
  const auto is_member = [&](const auto& entry) { return entry->execution.get() == &member; };
  const auto entry = std::ranges::find_if(entries_, is_member);
  const bool is_leaving = entry == entries_.end();
  if (!is_leaving && member.activity() == Activity::kFinished) return Dismiss(entry);
  if (meeting_ != nullptr && meeting_->has_tile() && meeting_->all_failed())
    return RunJointTile(worker);
  mutex_.Unlock();
  return is_leaving || !member.Watch() ? TileResult::kWaitingForCaller : TileResult::kRan;
}

TileResult Cohort::RunMember(std::shared_ptr<Entry> entry, int worker) {
  ++entry->workers;
  mutex_.Unlock();
  entry->execution->RunTile(worker);
  --entry->workers;
  // A stop fires no event, and this worker may not come back.
  if (entry->execution->activity() != Activity::kBusy) NoteWork();
  return TileResult::kRan;
}

TileResult Cohort::Dismiss(Entries::iterator entry) {
  const std::shared_ptr<Entry> leaver = std::move(*entry);
  entries_.erase(entry);
  mutex_.Unlock();
  leaver->execution->EndStopping();
  std::exchange(leaver->left, nullptr)();
  // The leaver's task may have been the only one that was not waiting.
  NoteWork();
  return TileResult::kRan;
}

TileResult Cohort::Wait() {
  // Whatever ends the wait comes after this store, and so calls `runnable_`: a meeting ends under
  // the lock, and a busy member is asked below to report its next work.
  starved_ = true;
  bool has_work = false;
  bool all_stopped = !is_meeting_;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (entry->execution->activity() == Activity::kStopped) continue;
    all_stopped = false;
    has_work |= entry->execution->Watch();
  }
  mutex_.Unlock();
  if (!has_work && !all_stopped) return TileResult::kWaitingForTiles;
  NoteWork();
  return TileResult::kRan;
}

TileResult Cohort::Meet() {
  is_meeting_ = true;
  std::vector<Meeting::Part> stopped;
  stopped.reserve(entries_.size());
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (const auto stop = entry->execution->stop()) stopped.push_back({entry->execution, *stop});
  }
  mutex_.Unlock();
  Publish(Meeting::Begin(device_, std::move(stopped)));
  return TileResult::kRan;
}

void Cohort::Publish(std::unique_ptr<Meeting> meeting) {
  {
    const MutexLock lock(mutex_);
    is_meeting_ = meeting != nullptr;
    meeting_ = std::move(meeting);
  }
  NoteWork();
}

TileResult Cohort::RunJointTile(int worker) {
  Meeting& meeting = *meeting_;
  const int64_t tile = meeting.TakeTile(worker);
  if (!meeting.GiveUp()) {
    const MutexUnlock unlock(mutex_);
    meeting.RunTile(tile, worker);
  }
  if (!meeting.EndTile()) {
    mutex_.Unlock();
    return TileResult::kRan;
  }
  std::unique_ptr<Meeting> ended = std::move(meeting_);
  // Any other member must get its chance to catch up.
  const bool has_all = ended->size() == entries_.size();
  mutex_.Unlock();
  if (!has_all || !ended->Continue()) std::exchange(ended, nullptr)->End();
  Publish(std::move(ended));
  return TileResult::kRan;
}

}  // namespace halfpipe
