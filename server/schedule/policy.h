// Which task a free worker of one device takes next. The policy owns no thread, lock or clock:
// events go in and turns come out.
//
// Clients share the device's time equally. A client's share goes to its oldest task, so long tasks
// finish and equal ones do so in order; but up to half of it may go to its task with the least
// work left, so small tasks overtake.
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
};

class Policy {
 public:
  using TaskId = uint64_t;  // never 0

  // How long a turn should last: what a new task waits at most, beside one tile.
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
  absl::StatusOr<TaskId> Submit(const Ticket& ticket, double now);
  // These two pass over a task that has finished.
  void Wake(TaskId id);
  // The task was cancelled, and needs only a moment to end: it goes before all others.
  void Expedite(TaskId id);

  std::optional<Turn> BeginTurn(double now);
  // Returns true, once for each task, when it has finished and its last turn has ended.
  bool EndTurn(const Turn& turn, Outcome outcome, double seconds);

  // How long other tasks would hold up this one.
  double ExpectedWait(const Ticket& ticket) const;
  // Whether BeginTurn() would give a turn.
  bool has_work() const { return !urgent_.empty() || !ready_clients_.empty(); }
  int queue_depth() const { return queued_; }
  bool empty() const { return tasks_.empty(); }

 private:
  // Work is in seconds of one worker.
  struct Task {
    Ticket ticket;
    double work = 0;
    double served = 0;
    int workers = 0;
    bool parked = false;
    bool urgent = false;
    bool finished = false;

    // One that outlasts its estimate may well do so by as much again.
    double work_left() const { return work > served ? work - served : served - work; }
    // What it adds to the backlog. The part that is done counts too: on a busy device another call
    // will take its place, and would otherwise make the calls beside it miss their deadlines.
    double weight() const { return std::max(work, served); }
    // One worker may have found nothing to do while another is in a long tile.
    bool queued() const { return (!parked || workers > 0) && !finished; }
  };
  struct Client {
    int tasks = 0;
    int queued = 0;
    double backlog = 0;
    // The work that was refused since its last task came in. It is likely to try as much again,
    // unless it has been quiet since `last_try`.
    double unmet = 0;
    double last_try = 0;
    // Its service so far, on the scale of `fair_time_`.
    double time = 0;
    // For how much longer its small tasks may overtake its oldest.
    double credit = 0;
    // Its tasks that can use another worker.
    std::set<TaskId> by_age;
    std::set<std::pair<double, TaskId>> by_size;
  };

  absl::Status Admit(const Ticket& ticket, double now) const;
  void SetUnmet(Client& client, double work);
  int Width(const Task& task) const;
  // Every change to a task or its client lies between these two.
  void Unlist(TaskId id, const Task& task, Client& client);
  void List(TaskId id, const Task& task, Client& client);
  Turn Choose() const;
  void Charge(Client& client, const Turn& turn, double seconds);
  void Calibrate(const Task& task);

  const int workers_;
  const int max_queue_;
  TaskId last_id_ = 0;
  std::unordered_map<TaskId, Task> tasks_;
  std::unordered_map<uint64_t, Client> clients_;
  std::set<std::pair<double, uint64_t>> ready_clients_;
  std::set<TaskId> urgent_;
  int queued_ = 0;
  int busy_clients_ = 0;
  int unmet_clients_ = 0;
  double backlog_ = 0;
  // The service of a client that had always had exactly its share.
  double fair_time_ = 0;
  // How much longer than estimated recent tasks have taken.
  double slowness_ = 1;
};

}  // namespace halfpipe
