#include "kernels/runtime/cohort.h"

#include <algorithm>
#include <numeric>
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
  if (joint_ != nullptr && joint_->started < joint_->tiles) return RunJointTile(worker);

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

std::vector<Cohort::Joint::Part> Cohort::NextGroup(const Entries& entries) {
  std::vector<Joint::Part> group;
  group.reserve(entries.size());
  for (const std::shared_ptr<Entry>& entry : entries) {
    if (const auto stop = entry->execution->stop()) group.push_back({entry->execution, *stop});
  }
  if (group.empty()) return group;
  const auto progress = [](const Joint::Part& part) {
    return std::pair(part.stop.sharing.order, part.stop.pass.band.begin);
  };
  const Sharing::Weight weight = std::ranges::min_element(group, {}, progress)->stop.sharing.weight;
  std::erase_if(group, [&](const Joint::Part& part) { return part.stop.sharing.weight != weight; });
  return group;
}

std::unique_ptr<Cohort::Joint> Cohort::Begin(std::vector<Joint::Part> group) {
  auto joint = std::make_unique<Joint>();
  absl::InlinedVector<JobPass, 32> passes;
  for (Joint::Part& part : group) {
    if (!part.execution->BeginJoint(part.stop)) continue;
    passes.push_back(part.stop.pass);
    joint->parts.push_back(std::move(part));
  }
  if (passes.size() > 1) joint->pass = device_.Join(passes);
  if (joint->pass == nullptr) {
    for (const Joint::Part& part : joint->parts) part.execution->AbandonJoint(part.stop);
    return nullptr;
  }
  joint->tiles = joint->pass->tile_count();
  joint->next.resize(workers_);
  std::iota(joint->next.begin(), joint->next.end(), 0);
  return joint;
}

int64_t Cohort::Joint::Take(int worker) {
  const int64_t workers = std::ssize(next);
  while (next[worker] >= tiles) worker = static_cast<int>((worker + 1) % workers);
  ++started;
  return std::exchange(next[worker], next[worker] + workers);
}

TileResult Cohort::Meet() {
  is_meeting_ = true;
  std::vector<Joint::Part> group = NextGroup(entries_);
  mutex_.Unlock();
  std::unique_ptr<Joint> joint = Begin(std::move(group));
  mutex_.Lock();
  is_meeting_ = joint != nullptr;
  joint_ = std::move(joint);
  mutex_.Unlock();
  NoteWork();
  return TileResult::kRan;
}

TileResult Cohort::RunJointTile(int worker) {
  Joint& joint = *joint_;
  const int64_t tile = joint.Take(worker);
  const auto has_failed = [](const Joint::Part& part) { return part.execution->has_failed(); };
  const bool is_wanted = !std::ranges::all_of(joint.parts, has_failed);
  if (is_wanted) {
    const MutexUnlock unlock(mutex_);
    joint.pass->RunTile(tile, worker);
  } else {
    joint.tiles = joint.started;
  }
  if (++joint.ended < joint.tiles) {
    mutex_.Unlock();
    return TileResult::kRan;
  }
  const std::unique_ptr<Joint> ended = std::move(joint_);
  mutex_.Unlock();

  // The pass may use the members' runners until it is destroyed.
  absl::InlinedVector<absl::Status, 32> statuses;
  for (int member = 0; member < std::ssize(ended->parts); ++member) {
    statuses.push_back(has_failed(ended->parts[member]) ? absl::OkStatus()
                                                        : ended->pass->status(member));
  }
  ended->pass.reset();
  for (size_t member = 0; member < statuses.size(); ++member) {
    const Joint::Part& part = ended->parts[member];
    part.execution->EndJoint(part.stop, statuses[member]);
  }
  mutex_.Lock();
  is_meeting_ = false;
  mutex_.Unlock();
  NoteWork();
  return TileResult::kRan;
}

}  // namespace halfpipe
