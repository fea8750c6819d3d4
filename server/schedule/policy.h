// Admission control and fair queuing for one device: which tasks are accepted, and which one a free
// worker runs for its next turn (time slice). The policy owns no thread, lock or clock, so tests
// can simulate it.
//
// Clients share the device's time equally: the one with the least virtual time goes next. A
// client's share goes to its oldest task, so long tasks finish and equal ones do so in order; but
// up to half of it may go to its task with the least work left, so small tasks overtake.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "absl/status/statusor.h"

namespace halfpipe {

// Times are seconds on any steady clock.
inline constexpr double kNever = std::numeric_limits<double>::infinity();

// What the policy knows of a task.
struct Ticket {
  uint64_t client = 0;
  // Its expected time on the idle device, with all the workers that it can use.
  double seconds = 0;
  double deadline = kNever;
  int max_workers = std::numeric_limits<int>::max();
  // It continues a call that was already admitted, so it is never refused.
  bool admitted = false;
  // Its turns go to a whole cohort, so only the sum over many such tasks can be compared with
  // their estimates.
  bool works_for_others = false;
};

class Policy {
 public:
  using TaskId = uint64_t;  // never 0

  // How long a turn should last. A turn ends between tiles, so it may overrun by one tile.
  static constexpr double kQuantum = 1e-3;

  struct Turn {
    TaskId task = 0;
    // Its deadline has passed, so the worker must end it rather than work on it.
    bool expired = false;
    // It was taken ahead of an older task of its client.
    bool overtakes = false;
  };
  enum class Outcome : uint8_t {
    kYielded,   // it has more work
    kParked,    // it has none until Wake()
    kFinished,  // other workers' turns may still be open
  };

  // At most `max_queue` tasks wait for or use the `workers`; parked tasks do not count.
  Policy(int workers, int max_queue);

  // RESOURCE_EXHAUSTED if the queue is full, or holds more than fits before the task's deadline.
  absl::StatusOr<TaskId> Submit(Ticket ticket, double now);
  // Makes a parked task runnable. This and Expedite() ignore a task that has finished.
  void Wake(TaskId id);
  // The task was cancelled, and needs only a moment to end: it goes before all others.
  void Expedite(TaskId id);

  std::optional<Turn> BeginTurn(double now);
  // Returns true, once for each task, when it has finished and its last turn has ended.
  bool EndTurn(const Turn& turn, Outcome outcome, double seconds);

  // How long the queued tasks would delay one with this ticket.
  double ExpectedWait(const Ticket& ticket) const;
  // Whether BeginTurn() would give a turn.
  bool has_work() const { return !urgent_.empty() || !ready_clients_.empty(); }
  int queue_depth() const { return queued_; }
  bool empty() const { return tasks_.empty(); }

 private:
  // Work is measured in worker-seconds.
  struct Task {
    Ticket ticket;
    double work = 0;        // estimated
    double correction = 1;  // the factor that Submit() applied to the estimate
    double served = 0;      // done so far
    int workers = 0;        // its open turns
    bool parked = false;
    bool urgent = false;  // cancelled or past its deadline, so it goes first in order to end
    bool finished = false;

    // A task that has overrun its estimate is assumed to overrun by as much again.
    double work_left() const { return work > served ? work - served : served - work; }
    // What it adds to the backlog. Work already done counts too: on a busy device a new call
    // replaces each one that ends, so counting only what is left would admit calls that then miss
    // their deadlines.
    double weight() const { return std::max(work, served); }
    // A parked task counts while a turn is open: one worker may have found nothing to do while
    // another is in a long tile.
    bool queued() const { return (!parked || workers > 0) && !finished; }
  };
  struct Client {
    int tasks = 0;
    int queued = 0;
    double backlog = 0;
    // The work refused since its last task was admitted. It counts as demand, because the client
    // is likely to retry, until the client has been quiet for a while after `last_try`.
    double unmet = 0;
    double last_try = 0;
    // Its virtual time: the service that it has received, on the scale of `fair_time_`.
    double time = 0;
    // For how many more seconds its small tasks may overtake its oldest.
    double credit = 0;
    // Its tasks that can use another worker.
    std::set<TaskId> by_age;
    std::set<std::pair<double, TaskId>> by_size;
  };

  absl::Status Admit(const Ticket& ticket, double now) const;
  void SetUnmet(Client& client, double work);
  // How many workers the task can use at once.
  int Width(const Task& task) const;
  // Take a task out of the ordered sets and the totals, and put it back. Any change to a field that
  // those depend on must lie between the two.
  void Unlist(TaskId id, const Task& task, Client& client);
  void List(TaskId id, const Task& task, Client& client);
  Turn Choose() const;
  void Charge(Client& client, const Turn& turn, double seconds);
  // Learns from a finished task how far off the estimates are.
  void Calibrate(const Task& task);
  // How much slower than `slowness_` says the tasks that work for others have been. It is at least
  // 1: they are often quicker together, but the next may share less.
  double CohortCorrection() const;

  const int workers_;
  const int max_queue_;
  TaskId last_id_ = 0;
  std::unordered_map<TaskId, Task> tasks_;
  std::unordered_map<uint64_t, Client> clients_;
  // Clients with a task that can use a worker, by virtual time.
  std::set<std::pair<double, uint64_t>> ready_clients_;
  std::set<TaskId> urgent_;
  int queued_ = 0;
  int busy_clients_ = 0;   // with a queued task
  int unmet_clients_ = 0;  // with refused work
  double backlog_ = 0;
  // The system's virtual time: that of a client which always received exactly its share.
  double fair_time_ = 0;
  // A moving average of the ratio of actual to estimated time.
  double slowness_ = 1;
  // Decaying sums of the actual and the estimated work of tasks that work for others.
  double cohorts_served_ = 0;
  double cohorts_work_ = 0;
};

}  // namespace halfpipe
