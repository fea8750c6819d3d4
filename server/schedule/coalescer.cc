// Each call stays a task of its own, with its own deadline and share of the workers. The members of
// a cohort all work on one Execution, so it goes on for as long as any of them does.
#include "server/schedule/coalescer.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "server/schedule/stacked_job.h"

namespace halfpipe {
namespace {

// A cohort's size limit. With more rows a product is compute-bound, and sharing gains little.
constexpr size_t kMostCalls = 32;

// Jobs can be coalesced if they have the same plan and the same resident arguments.
using Key = std::vector<const void*>;

Key KeyOf(const Job& job) {
  Key key = {job.plan.get()};
  for (const Job::Argument& argument : job.arguments) {
    key.push_back(argument.resident ? argument.handle.storage().get() : nullptr);
  }
  return key;
}

}  // namespace

struct Coalescer::Queues {
  struct Queue {
    // Each running cohort, and how many of its members have not left it.
    std::map<const Cohort*, size_t> running;
    std::vector<std::shared_ptr<Member>> waiting;
  };

  explicit Queues(Device& device) : device(device) {}

  Device& device;
  // Guards the members' state too. No callback runs under it.
  Mutex mutex;
  std::map<Key, Queue> by_key ABSL_GUARDED_BY(mutex);
};

class Coalescer::Cohort {
 public:
  Cohort(Device& device, std::vector<Job> jobs, std::vector<std::weak_ptr<Member>> members)
      : device_(device), jobs_(std::move(jobs)), members_(std::move(members)) {}

  size_t size() const { return members_.size(); }
  // The first call stacks the jobs, so the copying happens on a worker and outside the lock.
  Execution& execution();
  bool worth_a_turn() const { return !started_ || execution_->worth_a_turn(); }

 private:
  Device& device_;
  std::vector<Job> jobs_;
  const std::vector<std::weak_ptr<Member>> members_;
  std::once_flag once_;
  std::unique_ptr<Execution> execution_;
  std::atomic<bool> started_ = false;
};

class Coalescer::Member final : public JobProgress, public std::enable_shared_from_this<Member> {
 public:
  Member(std::shared_ptr<Queues> queues, Job job, Events events)
      : queues_(std::move(queues)),
        key_(KeyOf(job)),
        job_(std::move(job)),
        piece_ready_(std::move(events.piece_ready)),
        runnable_(std::move(events.runnable)) {}

  // Does nothing once the member has finished. Its task may be destroyed from then on, while other
  // members are still about to wake it.
  void Wake() {
    const MutexLock lock(wake_mutex_);
    if (runnable_) runnable_();
  }

  TileResult RunTile(int worker) override {
    queues_->mutex.Lock();
    HP_DCHECK((state_ == State::kRunning) == (cohort_ != nullptr));
    switch (state_) {
      case State::kNew:
      case State::kWaiting:
        if (status_.ok()) return StartOrWait();
        return Leave(/*cohort_ended=*/false);
      case State::kRunning:
        // A cancelled member just leaves, unless it is the last and must stop the execution.
        if (status_.ok() || IsLastInCohort()) return RunCohortTile(worker);
        return Leave(/*cohort_ended=*/false);
      case State::kLeaving:
        queues_->mutex.Unlock();
        return TileResult::kWaitingForTiles;
      case State::kFinished:
        queues_->mutex.Unlock();
        return TileResult::kFinished;
    }
    HP_UNREACHABLE();
  }

  bool worth_a_turn() const override {
    const MutexLock lock(queues_->mutex);
    return state_ == State::kRunning ? cohort_->worth_a_turn() : state_ != State::kLeaving;
  }

  // Suits() rules out jobs whose arguments are still arriving.
  void InputArrived(int /*argument*/, int64_t /*elements*/) override {}

  std::optional<Piece> TakePiece() override {
    const MutexLock lock(queues_->mutex);
    if (pieces_.empty()) return std::nullopt;
    std::optional<Piece> piece = std::move(pieces_.front());
    pieces_.pop_front();
    return piece;
  }

  void Cancel(const absl::Status& reason) override {
    MutexLock lock(queues_->mutex);
    if (state_ == State::kFinished) return;
    status_.Update(reason);
    lock.Unlock();
    Wake();
  }

  absl::Status status() const override {
    const MutexLock lock(queues_->mutex);
    return status_;
  }

  TensorHandle result(int output) const override { return results_[output]; }

 private:
  using Members = std::vector<std::shared_ptr<Member>>;
  enum class State : uint8_t {
    kNew,
    kWaiting,  // in its queue, for the running cohorts to end
    kRunning,  // in `cohort_`
    kLeaving,  // one worker is copying out its results, if it has any
    kFinished,
  };

  void UnlockAndWake(const Members& members) ABSL_UNLOCK_FUNCTION(queues_->mutex) {
    queues_->mutex.Unlock();
    for (const std::shared_ptr<Member>& member : members) member->Wake();
  }

  bool IsLastInCohort() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(queues_->mutex) {
    return queues_->by_key.at(key_).running.at(cohort_.get()) == 1;
  }

  TileResult StartOrWait() ABSL_UNLOCK_FUNCTION(queues_->mutex) {
    Queues::Queue& queue = queues_->by_key[key_];
    if (state_ == State::kNew) queue.waiting.push_back(shared_from_this());
    state_ = State::kWaiting;
    if (!queue.running.empty() && queue.waiting.size() < kMostCalls) {
      queues_->mutex.Unlock();
      return TileResult::kWaitingForCaller;
    }
    UnlockAndWake(Start(queue, std::exchange(queue.waiting, {})));
    return TileResult::kRan;
  }

  TileResult RunCohortTile(int worker) ABSL_UNLOCK_FUNCTION(queues_->mutex) {
    std::shared_ptr<Cohort> cohort = cohort_;
    const absl::Status status = status_;
    queues_->mutex.Unlock();
    if (!status.ok()) cohort->execution().Cancel(status);
    const TileResult result = cohort->execution().RunTile(worker);
    if (result != TileResult::kFinished) return result;
    queues_->mutex.Lock();
    if (cohort_ != cohort) {  // another worker on this member saw the end first
      queues_->mutex.Unlock();
      return TileResult::kRan;
    }
    cohort = nullptr;  // so that Leave() can free it
    return Leave(/*cohort_ended=*/true);
  }

  // Makes a cohort of `members`, and returns them for the caller to wake.
  Members Start(Queues::Queue& queue, Members members) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queues_->mutex) {
    HP_DCHECK(!members.empty() && members.size() <= kMostCalls);
    std::vector<Job> jobs;
    jobs.reserve(members.size());
    for (const std::shared_ptr<Member>& member : members) jobs.push_back(member->job_);
    const auto cohort = std::make_shared<Cohort>(
        queues_->device, std::move(jobs),
        std::vector<std::weak_ptr<Member>>(members.begin(), members.end()));
    for (int index = 0; index < std::ssize(members); ++index) {
      Member& member = *members[index];
      member.queues_->mutex.AssumeHeld();  // all members have the same `queues_`
      HP_DCHECK(member.cohort_ == nullptr);
      member.state_ = State::kRunning;
      member.cohort_ = cohort;
      member.index_ = index;
    }
    queue.running.emplace(cohort.get(), members.size());
    return members;
  }

  // Takes this member out of its cohort or its queue. If that ends the last running cohort, starts
  // the waiting members and returns them.
  Members Withdraw() ABSL_EXCLUSIVE_LOCKS_REQUIRED(queues_->mutex) {
    const auto entry = queues_->by_key.try_emplace(key_).first;
    Queues::Queue& queue = entry->second;
    std::erase(queue.waiting, shared_from_this());
    if (cohort_ != nullptr && --queue.running.at(cohort_.get()) == 0) {
      queue.running.erase(cohort_.get());
    }
    cohort_ = nullptr;
    if (!queue.running.empty()) return {};
    if (!queue.waiting.empty()) return Start(queue, std::exchange(queue.waiting, {}));
    queues_->by_key.erase(entry);
    return {};
  }

  TileResult Leave(bool cohort_ended) ABSL_UNLOCK_FUNCTION(queues_->mutex) {
    std::shared_ptr<Cohort> cohort = cohort_;
    const int index = index_;
    Members started = Withdraw();
    const bool has_results = cohort_ended && status_.ok();
    if (has_results && cohort->size() > 1 && !cohort->execution().status().ok()) {
      // Another member's input may have caused the error, so run this one again alone.
      started.push_back(Start(queues_->by_key[key_], {shared_from_this()}).front());
      UnlockAndWake(started);
      return TileResult::kRan;
    }
    state_ = State::kLeaving;
    UnlockAndWake(started);

    std::deque<Piece> pieces;
    const absl::Status status =
        has_results ? Collect(cohort->execution(), index, pieces) : absl::OkStatus();
    const bool has_pieces = !pieces.empty();
    {
      const MutexLock lock(queues_->mutex);
      status_.Update(status);
      pieces_ = std::move(pieces);
    }
    if (has_pieces && piece_ready_) piece_ready_();
    {
      const MutexLock lock(wake_mutex_);
      runnable_ = nullptr;
    }
    cohort = nullptr;  // before kFinished, which lets the call release its reservation
    const MutexLock lock(queues_->mutex);
    state_ = State::kFinished;
    return TileResult::kFinished;
  }

  // Copies out the results of the cohort's member number `index`.
  absl::Status Collect(const Execution& execution, int index, std::deque<Piece>& pieces) {
    HP_RETURN_IF_ERROR(execution.status());
    for (int output = 0; output < std::ssize(job_.deliveries); ++output) {
      HP_ASSIGN_OR_RETURN(const Tensor own, Unstack(execution.result(output),
                                                    job_.plan->outputs[output].type, index));
      results_.emplace_back(own);
      switch (job_.deliveries[output]) {
        case Delivery::kStream:
          pieces.push_back({output, 0, own.Slice(0, {own.elements()})});
          break;
        case Delivery::kKeep:
          break;
      }
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Queues> queues_;
  const Key key_;
  const Job job_;
  const std::function<void()> piece_ready_;
  // Written by the one worker that sets kLeaving, and read only from kFinished on.
  std::vector<TensorHandle> results_;

  Mutex wake_mutex_;
  std::function<void()> runnable_ ABSL_GUARDED_BY(wake_mutex_);

  State state_ ABSL_GUARDED_BY(queues_->mutex) = State::kNew;
  absl::Status status_ ABSL_GUARDED_BY(queues_->mutex);
  std::shared_ptr<Cohort> cohort_ ABSL_GUARDED_BY(queues_->mutex);
  int index_ ABSL_GUARDED_BY(queues_->mutex) = 0;  // within `cohort_`
  std::deque<Piece> pieces_ ABSL_GUARDED_BY(queues_->mutex);
};

Execution& Coalescer::Cohort::execution() {
  std::call_once(once_, [this] {
    const auto wake_all = [this] {
      for (const std::weak_ptr<Member>& member : members_) {
        if (const std::shared_ptr<Member> alive = member.lock()) alive->Wake();
      }
    };
    const absl::StatusOr<Job> stacked = StackJobs(jobs_);
    execution_ = std::make_unique<Execution>(device_, stacked.value_or(jobs_.front()),
                                             JobProgress::Events{wake_all});
    if (!stacked.ok()) execution_->Cancel(stacked.status());
    jobs_.clear();
    started_ = true;
  });
  return *execution_;
}

Coalescer::Coalescer(Device& device) : queues_(std::make_shared<Queues>(device)) {}

bool Coalescer::Suits(const Job& job, const Device::Estimate& estimate) {
  constexpr int64_t kFewRows = 8;
  constexpr double kLeastWeights = 512 << 10;
  constexpr double kMostSeconds = 0.25;
  constexpr int64_t kMostBytes = 4 << 20;
  const Plan& plan = *job.plan;
  if (estimate.seconds > kMostSeconds || estimate.host_bytes > kMostBytes) return false;
  // A stacked plan has no way to say that each call's output begins with the same prefix.
  const auto is_computed = [&](const Plan::Output& output) {
    return output.prefix == kNoBuffer && plan.buffers[output.buffer].first_stage >= 0;
  };
  if (!std::ranges::all_of(plan.outputs, is_computed)) return false;

  double weights = 0;
  double shared_flops = 0;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      const ProductStep* product = step.product();
      if (product == nullptr || step.row_count() > kFewRows) continue;
      const auto is_resident = [&](const ProductStep::Part& part) {
        const Buffer& buffer = plan.buffers[step.accesses[part.access].buffer];
        return buffer.role == Buffer::Role::kBinding && job.arguments[buffer.index].resident;
      };
      if (!std::ranges::all_of(product->right, is_resident)) continue;
      weights += static_cast<double>(step.row_length()) * static_cast<double>(product->depth);
      shared_flops += step.flops();
    }
  }
  return weights >= kLeastWeights && 2 * shared_flops >= plan.flops() &&
         ExtraBytes(job) <= kMostBytes &&
         std::ranges::none_of(job.arguments, &Job::Argument::arriving);
}

int64_t Coalescer::ExtraBytes(const Job& job) {
  int64_t bytes = 0;
  for (size_t index = 0; index < job.arguments.size(); ++index) {
    if (!job.arguments[index].resident) bytes += job.plan->bindings[index].type.bytes();
  }
  for (const Plan::Output& output : job.plan->outputs) bytes += output.type.bytes();
  return bytes;
}

std::shared_ptr<JobProgress> Coalescer::Join(Job job, JobProgress::Events events) {
  return std::make_shared<Member>(queues_, std::move(job), std::move(events));
}

}  // namespace halfpipe
