#include "server/schedule/batcher.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/runtime/cohort.h"
#include "server/schedule/cohort_policy.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {
namespace {

// How far a cohort may fall behind by lending its turns, as a part of its calls' estimated work.
constexpr double kMostLent = 0.1;

}  // namespace

// A cohort, and the calls that found no work in it and may have parked.
class Batcher::DrivenCohort : public std::enable_shared_from_this<DrivenCohort> {
 public:
  DrivenCohort(Device& device, CohortPolicy::Key line)
      : cohort_(device, [this] { WakeStarved(); }), line_(std::move(line)) {}

  Cohort& cohort() { return cohort_; }
  void AddSlack(double seconds) { slack_ += seconds; }
  // Returns kFinished if the cohort is empty. The tile may be one of the cohort that the worker
  // `last` ran, and otherwise this one takes that place.
  TileResult RunTile(Member& member, int worker, std::shared_ptr<DrivenCohort>& last);

 private:
  // Returns whether it ran a tile of `other`.
  bool LendTile(DrivenCohort& other, int worker);
  void WakeStarved();

  Cohort cohort_;
  const CohortPolicy::Key line_;
  // The worker-seconds that it may still lend. What it borrows adds to them.
  std::atomic<double> slack_ = 0;
  Mutex mutex_{Mutex::Waiting::kSpinFirst};
  std::vector<std::pair<const Member*, std::weak_ptr<Member>>> starved_ ABSL_GUARDED_BY(mutex_);
};

// The policy, and the calls and cohorts that it knows by number.
class Batcher::Registry {
 public:
  enum class Event : uint8_t { kArrive, kPoll, kCancel, kLeaveCohort };

  explicit Registry(Device& device)
      : device_(device), last_cohorts_(device.description().parallelism) {}

  Device& device() const { return device_; }
  CohortPolicy::CallId NewId() { return ++last_id_; }
  // Only that worker may use it.
  std::shared_ptr<DrivenCohort>& LastCohortOf(int worker) { return last_cohorts_[worker]; }
  // Ignores an event that does not apply to the member's state.
  void Handle(Event event, Member& member);

 private:
  struct Running {
    std::shared_ptr<DrivenCohort> driven;
    int members = 0;
    std::weak_ptr<Member> first;
  };
  using Members = std::vector<std::shared_ptr<Member>>;

  CohortPolicy::Decision Remove(Member& member, double now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds to `changed` the members that must be woken.
  void Apply(const CohortPolicy::Decision& decision, double now, Members& changed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  std::atomic<CohortPolicy::CallId> last_id_ = 0;
  std::vector<std::shared_ptr<DrivenCohort>> last_cohorts_;

  // The members' states change under it too. No callback runs under it.
  Mutex mutex_;
  CohortPolicy policy_ ABSL_GUARDED_BY(mutex_);
  std::map<CohortPolicy::CallId, std::shared_ptr<Member>> members_ ABSL_GUARDED_BY(mutex_);
  std::map<CohortPolicy::CohortId, Running> running_ ABSL_GUARDED_BY(mutex_);
};

class Batcher::Member final : public BatchedJob, public std::enable_shared_from_this<Member> {
 public:
  Member(std::shared_ptr<Registry> registry, const Device::Estimate& estimate,
         std::function<void()> runnable)
      : registry_(std::move(registry)),
        call_{registry_->NewId(), estimate.shared_weight, estimate.shared_rows, estimate.seconds,
              estimate.shared_elements},
        runnable_(std::move(runnable)) {}

  // The second half of the constructor. A worker that is running the job for another call may fire
  // its events after this member is gone.
  void Adopt(Job job, std::function<void()> piece_ready) {
    const auto runnable = [weak = weak_from_this()] {
      if (const std::shared_ptr<Member> self = weak.lock()) self->OnRunnable();
    };
    execution_ = std::make_shared<Execution>(registry_->device(), std::move(job),
                                             Events{runnable, std::move(piece_ready)});
  }

  // Does nothing once the job has finished, since its task may be destroyed from then on.
  void Wake() {
    const MutexLock lock(wake_mutex_);
    if (runnable_) runnable_();
  }

  void Enter() override { registry_->Handle(Registry::Event::kArrive, *this); }
  double wake_time() const override { return poll_time_; }
  double start_time() const override { return start_time_; }

  TileResult RunTile(int worker) override {
    if (state_ == State::kNew) Enter();
    if (poll_time_ != kNever && Now() >= poll_time_)
      registry_->Handle(Registry::Event::kPoll, *this);
    if (state_ == State::kAlone) return RunAlone(worker);
    if (state_ == State::kInCohort && execution_->has_failed()) {
      return own_.load()->cohort().End(*execution_, worker);
    }
    if (IsSolo()) {
      const TileResult result = execution_->RunTile(worker);
      // If company came meanwhile, the job may have stopped, and no event would wake this task.
      if (result == TileResult::kRan || (result == TileResult::kWaitingForTiles && IsSolo()))
        return result;
    }
    DrivenCohort* const driven = driven_;
    const TileResult result = driven
                                  ? driven->RunTile(*this, worker, registry_->LastCohortOf(worker))
                                  : TileResult::kFinished;
    // With no cohort to work for, it waits until Registry changes its state, and wakes it.
    return result == TileResult::kFinished ? TileResult::kWaitingForCaller : result;
  }

  bool worth_a_turn() const override {
    if (state_ == State::kAlone || IsSolo()) return execution_->worth_a_turn();
    DrivenCohort* const driven = driven_;
    return driven == nullptr || driven->cohort().worth_a_turn();
  }

  bool waits_for_caller() const override { return execution_->waits_for_caller(); }

  void Cancel(const absl::Status& reason) override {
    execution_->Cancel(reason);
    registry_->Handle(Registry::Event::kCancel, *this);
    OnRunnable();
  }

  void InputArrived(int argument, int64_t elements) override {
    execution_->InputArrived(argument, elements);
  }
  std::optional<Piece> TakePiece() override { return execution_->TakePiece(); }
  absl::Status status() const override { return execution_->status(); }
  TensorHandle result(int output) const override { return execution_->result(output); }

 private:
  friend class Registry;

  // A member goes through these in order, and may skip any.
  enum class State : uint8_t { kNew, kWaiting, kInCohort, kAlone };

  bool IsSolo() const { return state_ == State::kInCohort && own_.load()->cohort().is_solo(); }

  void OnRunnable() {
    DrivenCohort* const driven = driven_;
    if (driven != nullptr) driven->cohort().NoteWork();
    Wake();
  }

  TileResult RunAlone(int worker) {
    const TileResult result = execution_->RunTile(worker);
    if (result == TileResult::kFinished) {
      const MutexLock lock(wake_mutex_);
      runnable_ = nullptr;
    }
    return result;
  }

  // Returns whether anything changed.
  bool Drive(const std::shared_ptr<DrivenCohort>& driven, double poll_time) {
    if (driven.get() == driven_ && poll_time == poll_time_) return false;
    if (driven != nullptr) ever_driven_.push_back(driven);
    driven_ = driven.get();
    poll_time_ = poll_time;
    return true;
  }

  const std::shared_ptr<Registry> registry_;
  const CohortPolicy::Call call_;
  std::shared_ptr<Execution> execution_;

  // Registry writes these under its lock. Workers read the atomic ones for each tile, without it.
  std::atomic<State> state_ = State::kNew;
  std::atomic<DrivenCohort*> driven_ = nullptr;
  std::atomic<DrivenCohort*> own_ = nullptr;  // from kInCohort on
  std::atomic<double> poll_time_ = kNever;
  std::atomic<double> start_time_ = 0;
  CohortPolicy::CohortId cohort_ = 0;
  std::vector<std::shared_ptr<DrivenCohort>> ever_driven_;  // all that `driven_` has pointed to

  Mutex wake_mutex_{Mutex::Waiting::kSpinFirst};
  std::function<void()> runnable_ ABSL_GUARDED_BY(wake_mutex_);
};

TileResult Batcher::DrivenCohort::RunTile(Member& member, int worker,
                                          std::shared_ptr<DrivenCohort>& last) {
  if (last.get() != this) {
    if (last != nullptr && LendTile(*last, worker)) return TileResult::kRan;
    last = shared_from_this();
  }
  const TileResult result = cohort_.RunTile(worker);
  if (result != TileResult::kWaitingForTiles) return result;
  {
    const MutexLock lock(mutex_);
    const auto is_member = [&](const auto& entry) { return entry.first == &member; };
    std::erase_if(starved_, is_member);
    starved_.emplace_back(&member, member.weak_from_this());
  }
  // Work may have come before the member was listed.
  return cohort_.worth_a_turn() ? TileResult::kRan : result;
}

bool Batcher::DrivenCohort::LendTile(DrivenCohort& other, int worker) {
  if (slack_ <= 0 || other.line_ != line_) return false;
  const double start = Now();
  if (other.cohort_.RunTile(worker) != TileResult::kRan) return false;
  const double seconds = Now() - start;
  AddSlack(-seconds);
  other.AddSlack(seconds);
  return true;
}

void Batcher::DrivenCohort::WakeStarved() {
  MutexLock lock(mutex_);
  const auto starved = std::exchange(starved_, {});
  lock.Unlock();
  for (const auto& entry : starved) {
    if (const std::shared_ptr<Member> member = entry.second.lock()) member->Wake();
  }
}

void Batcher::Registry::Handle(Event event, Member& member) {
  using enum Member::State;
  Members changed;
  {
    const MutexLock lock(mutex_);
    const double now = Now();
    const Member::State state = member.state_;
    if (event == Event::kArrive && state == kNew) {
      members_.emplace(member.call_.id, member.shared_from_this());
      member.state_ = kWaiting;
      Apply(policy_.Arrive(member.call_, now), now, changed);
    } else if (event == Event::kPoll && state == kWaiting) {
      Apply(policy_.Poll(member.call_, now), now, changed);
    } else if (event == Event::kLeaveCohort || (event == Event::kCancel && state <= kWaiting)) {
      changed.push_back(member.shared_from_this());
      Apply(Remove(member, now), now, changed);
    }
  }
  for (const std::shared_ptr<Member>& each : changed) each->Wake();
}

CohortPolicy::Decision Batcher::Registry::Remove(Member& member, double now) {
  if (member.cohort_ == 0) {
    member.start_time_ = now;
  } else if (--running_.at(member.cohort_).members == 0) {
    running_.erase(member.cohort_);
  }
  member.state_ = Member::State::kAlone;
  member.Drive(nullptr, kNever);
  if (members_.erase(member.call_.id) == 0) return {};
  return policy_.Leave(member.call_, member.cohort_, now);
}

void Batcher::Registry::Apply(const CohortPolicy::Decision& decision, double now,
                              Members& changed) {
  for (const CohortPolicy::CallId id : decision.waiting) {
    const std::shared_ptr<Member>& member = members_.at(id);
    const auto ahead = decision.ahead != 0 ? running_.at(decision.ahead).driven : nullptr;
    if (member->Drive(ahead, decision.poll_time)) changed.push_back(member);
  }
  if (decision.joining.empty()) return;
  Running& running = running_[decision.cohort];
  // A first member that has been running by itself may have parked without the cohort knowing.
  if (const std::shared_ptr<Member> first = running.first.lock()) changed.push_back(first);
  if (running.members == 0) {
    const std::shared_ptr<Member>& first = members_.at(decision.joining.front());
    running.driven = std::make_shared<DrivenCohort>(device_, CohortPolicy::KeyOf(first->call_));
    running.first = first;
  }
  for (const CohortPolicy::CallId id : decision.joining) {
    const std::shared_ptr<Member>& member = changed.emplace_back(members_.at(id));
    member->cohort_ = decision.cohort;
    member->start_time_ = now;
    ++running.members;
    running.driven->AddSlack(kMostLent * member->call_.seconds * device_.description().parallelism);
    running.driven->cohort().Add({member->execution_, [member] {
                                    member->registry_->Handle(Event::kLeaveCohort, *member);
                                  }});
  }
  // Only now, or a worker could take the first member past a product that the others would share.
  for (const CohortPolicy::CallId id : decision.joining) {
    Member& member = *members_.at(id);
    member.Drive(running.driven, kNever);
    member.own_ = running.driven.get();
    member.state_ = Member::State::kInCohort;
  }
}

Batcher::Batcher(Device& device) : registry_(std::make_shared<Registry>(device)) {}

bool Batcher::Suits(const Job& job, const Device::Estimate& estimate) {
  // A joint pass would mix the time of other calls into a profile.
  return estimate.shared_weight != nullptr && job.profile == nullptr &&
         std::ranges::none_of(job.arguments, &Job::Argument::arriving);
}

std::shared_ptr<BatchedJob> Batcher::Make(Job job, const Device::Estimate& estimate,
                                          JobProgress::Events events) {
  HP_DCHECK(estimate.shared_weight != nullptr);
  auto member = std::make_shared<Member>(registry_, estimate, std::move(events.runnable));
  member->Adopt(std::move(job), std::move(events.piece_ready));
  return member;
}

}  // namespace halfpipe
