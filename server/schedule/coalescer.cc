// Each call stays a task of its own, with its own deadline and share of the workers. The members of
// a cohort all work on one Execution, so it goes on for as long as any of them does.
#include "server/schedule/coalescer.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "server/schedule/stacked_job.h"

namespace halfpipe {
namespace {

// Beyond this many rows a product is bound by arithmetic.
constexpr size_t kMostCalls = 32;

// The plan and the resident arguments.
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
    int running = 0;  // cohorts
    std::vector<std::shared_ptr<Member>> waiting;
  };

  explicit Queues(Device& device) : device(device) {}

  Device& device;
  // Guards the members' state too. No event is sent under it.
  std::mutex mutex;
  std::map<Key, Queue> by_key;
};

class Coalescer::Cohort {
 public:
  Cohort(Device& device, std::vector<Job> jobs, std::vector<std::weak_ptr<Member>> members)
      : staying(members.size()),
        device_(device),
        jobs_(std::move(jobs)),
        members_(std::move(members)) {}

  size_t size() const { return members_.size(); }
  // The first to ask stacks the jobs.
  Execution& execution();
  bool worth_a_turn() const { return !started_ || execution_->worth_a_turn(); }

  size_t staying;  // guarded by the queues' mutex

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
        events_(std::move(events)) {}

  // Its owner may be gone from the end on, while others are still about to wake it.
  void Wake() {
    const std::lock_guard lock(wake_mutex_);
    if (events_.runnable) events_.runnable();
  }

  TileResult RunTile(int worker) override {
    Lock lock(queues_->mutex);
    if (state_ == State::kFinished) return TileResult::kFinished;
    if (state_ == State::kLeaving) return TileResult::kWaitingForTiles;
    if (cohort_ == nullptr && status_.ok()) return StartOrWait(lock);
    const bool is_last = cohort_ != nullptr && cohort_->staying == 1;
    if (!status_.ok() && !is_last) return Leave(lock, /*cohort_ended=*/false);

    const std::shared_ptr<Cohort> cohort = cohort_;
    const absl::Status status = status_;
    lock.unlock();
    if (!status.ok()) cohort->execution().Cancel(status);
    const TileResult turn = cohort->execution().RunTile(worker);
    if (turn != TileResult::kFinished) return turn;
    lock.lock();
    const bool is_first_to_see = cohort_ == cohort;
    return is_first_to_see ? Leave(lock, /*cohort_ended=*/true) : TileResult::kRan;
  }

  bool worth_a_turn() const override {
    const Lock lock(queues_->mutex);
    return cohort_ == nullptr ? state_ != State::kLeaving : cohort_->worth_a_turn();
  }

  void InputArrived(int /*argument*/, int64_t /*elements*/) override {}  // none is arriving

  std::optional<Piece> TakePiece() override {
    const Lock lock(queues_->mutex);
    if (pieces_.empty()) return std::nullopt;
    std::optional<Piece> piece = std::move(pieces_.front());
    pieces_.pop_front();
    return piece;
  }

  void Cancel(const absl::Status& reason) override {
    Lock lock(queues_->mutex);
    if (state_ == State::kFinished) return;
    status_.Update(reason);
    lock.unlock();
    Wake();
  }

  absl::Status status() const override {
    const Lock lock(queues_->mutex);
    return status_;
  }

  TensorHandle result(int output) const override { return results_[output]; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Members = std::vector<std::shared_ptr<Member>>;
  enum class State : uint8_t { kNew, kWaiting, kRunning, kLeaving, kFinished };

  static void WakeAll(Lock& lock, const Members& members) {
    lock.unlock();
    for (const std::shared_ptr<Member>& member : members) member->Wake();
  }

  TileResult StartOrWait(Lock& lock) {
    Queues::Queue& queue = queues_->by_key[key_];
    if (state_ == State::kNew) queue.waiting.push_back(shared_from_this());
    state_ = State::kWaiting;
    if (queue.running > 0 && queue.waiting.size() < kMostCalls)
      return TileResult::kWaitingForCaller;
    WakeAll(lock, Start(queue, std::exchange(queue.waiting, {})));
    return TileResult::kRan;
  }

  Members Start(Queues::Queue& queue, Members members) const {
    std::vector<Job> jobs;
    jobs.reserve(members.size());
    for (const std::shared_ptr<Member>& member : members) jobs.push_back(member->job_);
    const auto cohort = std::make_shared<Cohort>(
        queues_->device, std::move(jobs),
        std::vector<std::weak_ptr<Member>>(members.begin(), members.end()));
    for (int index = 0; index < std::ssize(members); ++index) {
      members[index]->state_ = State::kRunning;
      members[index]->cohort_ = cohort;
      members[index]->index_ = index;
    }
    ++queue.running;
    return members;
  }

  // Takes this member out of its cohort or its queue. Returns those who start in its place.
  Members Withdraw() {
    const auto entry = queues_->by_key.try_emplace(key_).first;
    Queues::Queue& queue = entry->second;
    std::erase(queue.waiting, shared_from_this());
    if (cohort_ != nullptr && --cohort_->staying == 0) --queue.running;
    cohort_ = nullptr;
    if (queue.running > 0) return {};
    if (!queue.waiting.empty()) return Start(queue, std::exchange(queue.waiting, {}));
    queues_->by_key.erase(entry);
    return {};
  }

  TileResult Leave(Lock& lock, bool cohort_ended) {
    const std::shared_ptr<Cohort> cohort = cohort_;
    Members started = Withdraw();
    const bool has_results = cohort_ended && status_.ok();
    if (has_results && cohort->size() > 1 && !cohort->execution().status().ok()) {
      // The fault may be another member's.
      started.push_back(Start(queues_->by_key[key_], {shared_from_this()}).front());
      WakeAll(lock, started);
      return TileResult::kRan;
    }
    state_ = State::kLeaving;
    WakeAll(lock, started);

    std::deque<Piece> pieces;
    const absl::Status status =
        has_results ? Collect(cohort->execution(), pieces) : absl::OkStatus();
    const bool has_pieces = !pieces.empty();
    lock.lock();
    status_.Update(status);
    pieces_ = std::move(pieces);
    lock.unlock();
    if (has_pieces && events_.piece_ready) events_.piece_ready();
    {
      const std::lock_guard wake_lock(wake_mutex_);
      events_.runnable = nullptr;
    }
    lock.lock();
    state_ = State::kFinished;
    return TileResult::kFinished;
  }

  absl::Status Collect(const Execution& execution, std::deque<Piece>& pieces) {
    HP_RETURN_IF_ERROR(execution.status());
    for (int output = 0; output < std::ssize(job_.deliveries); ++output) {
      HP_ASSIGN_OR_RETURN(const Tensor own, Unstack(execution.result(output),
                                                    job_.plan->outputs[output].type, index_));
      results_.push_back(TensorHandle(own));
      if (job_.deliveries[output] == Delivery::kStream) {
        pieces.push_back({output, 0, own.Slice(0, {own.elements()})});
      }
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Queues> queues_;
  const Key key_;
  const Job job_;
  std::mutex wake_mutex_;
  Events events_;

  State state_ = State::kNew;
  absl::Status status_;
  std::shared_ptr<Cohort> cohort_;
  int index_ = 0;
  std::vector<TensorHandle> results_;
  std::deque<Piece> pieces_;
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

  double weights = 0;
  double shared_flops = 0;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      if (step.kind != Step::Kind::kProduct || step.row_count() > kFewRows) continue;
      const Buffer& right = plan.buffers[step.accesses[step.product.right].buffer];
      if (right.role != Buffer::Role::kBinding || !job.arguments[right.index].resident) continue;
      weights += static_cast<double>(step.row_length()) * static_cast<double>(step.depth());
      shared_flops += step.flops();
    }
  }
  const auto is_computed = [&](const Plan::Output& output) {
    return plan.buffers[output.buffer].first_stage >= 0;
  };
  return weights >= kLeastWeights && 2 * shared_flops >= plan.flops() &&
         ExtraBytes(job) <= kMostBytes && std::ranges::all_of(plan.outputs, is_computed) &&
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
