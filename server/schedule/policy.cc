#include "server/schedule/policy.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// Waking another worker pays off only for about this much work.
constexpr double kWorkPerWorker = 25e-6;
// The most that a client may save up, against others or for overtaking.
constexpr double kMostCredit = 4 * Policy::kQuantum;
// A shorter wait than this is no full queue, whatever the deadline.
constexpr double kTolerableWait = 0.25;
// The part of its time that a task may be expected to wait; estimates are rough.
constexpr double kMostWaitOfDeadline = 0.75;
// A refused client that has not tried again for this long has given up.
constexpr double kRetryTime = 1;

}  // namespace

Policy::Policy(int workers, int max_queue) : workers_(workers), max_queue_(max_queue) {}

absl::Status Policy::Admit(const Ticket& ticket, double now) const {
  // A client may have half of the room that the others leave, so it cannot lock them out.
  const auto client = clients_.find(ticket.client);
  const int own = client == clients_.end() ? 0 : client->second.queued;
  if (own >= max_queue_ - queued_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue is full: it holds %d calls, %d of them from this connection, which may take "
        "half of what others leave of the %d that --max_queue allows",
        queued_, own, max_queue_));
  }
  const double patience = std::max(kTolerableWait, (ticket.deadline - now) * kMostWaitOfDeadline);
  if (unmet_clients_ == 0 && backlog_ * slowness_ / workers_ <= patience) {
    return absl::OkStatus();
  }
  const double wait = ExpectedWait(ticket);
  if (wait <= patience) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the queue is full: its %d calls would hold this one up for about %.2f s, and its deadline "
      "is in %.2f s",
      queued_, wait, ticket.deadline - now));
}

double Policy::ExpectedWait(const Ticket& ticket) const {
  if (queued_ == 0) return 0;
  const double work = ticket.seconds * workers_;
  // Of its own client's tasks, the smaller ones go first, and the oldest takes as much again.
  double ahead = 0;
  if (const auto own = clients_.find(ticket.client); own != clients_.end()) {
    for (const auto& [work_left, id] : own->second.by_size) {
      if (work_left > work) break;
      ahead += work_left;
    }
    ahead = std::min(own->second.backlog, 2 * ahead + work);
  }
  double wait = ahead;
  for (const auto& [key, client] : clients_) {
    if (key == ticket.client || client.queued == 0) continue;
    wait += std::min(client.backlog + client.unmet, ahead + work);
  }
  return wait * slowness_ / workers_;
}

absl::StatusOr<Policy::TaskId> Policy::Submit(const Ticket& ticket, double now) {
  if (!ticket.admitted) {
    const absl::Status verdict = Admit(ticket, now);
    if (const auto known = clients_.find(ticket.client); known != clients_.end()) {
      // One vast task says little about what its client will get in.
      Client& client = known->second;
      const double work = std::min(ticket.seconds * workers_, client.backlog);
      SetUnmet(client, verdict.ok() ? 0 : client.unmet + work);
      client.last_try = now;
    }
    HP_RETURN_IF_ERROR(verdict);
  }
  // A new client starts a little ahead, so that its first turn comes next.
  const auto [place, is_new] = clients_.try_emplace(ticket.client);
  Client& client = place->second;
  if (is_new) {
    client.time = fair_time_ - kQuantum;
    client.credit = kMostCredit;
  }
  ++client.tasks;
  const TaskId id = ++last_id_;
  Task& task = tasks_[id] = {ticket, ticket.seconds * std::min(workers_, ticket.max_workers)};
  ready_clients_.erase({client.time, ticket.client});
  List(id, task, client);
  return id;
}

void Policy::SetUnmet(Client& client, double work) {
  unmet_clients_ += (work > 0 ? 1 : 0) - (client.unmet > 0 ? 1 : 0);
  client.unmet = work;
}

void Policy::Wake(TaskId id) {
  const auto found = tasks_.find(id);
  if (found == tasks_.end()) return;
  Task& task = found->second;
  Client& client = clients_.at(task.ticket.client);
  Unlist(id, task, client);
  task.parked = false;
  List(id, task, client);
}

void Policy::Expedite(TaskId id) {
  if (const auto found = tasks_.find(id); found != tasks_.end()) found->second.urgent = true;
  Wake(id);
}

int Policy::Width(const Task& task) const {
  if (task.urgent) return 1;
  const double most = std::min(workers_, task.ticket.max_workers);
  return static_cast<int>(std::clamp(task.weight() / kWorkPerWorker, 1.0, most));
}

void Policy::Unlist(TaskId id, const Task& task, Client& client) {
  ready_clients_.erase({client.time, task.ticket.client});
  if (!task.queued()) return;
  urgent_.erase(id);
  client.by_age.erase(id);
  client.by_size.erase({task.work_left(), id});
  // Empty sums are exact, so rounding errors do not pile up.
  backlog_ = --queued_ == 0 ? 0 : backlog_ - task.weight();
  client.backlog = --client.queued == 0 ? 0 : client.backlog - task.weight();
  if (client.queued == 0) --busy_clients_;
}

void Policy::List(TaskId id, const Task& task, Client& client) {
  if (task.queued()) {
    ++queued_;
    if (client.queued++ == 0) ++busy_clients_;
    backlog_ += task.weight();
    client.backlog += task.weight();
  }
  if (task.queued() && !task.parked && task.workers < Width(task)) {
    if (task.urgent) {
      urgent_.insert(id);
    } else {
      client.by_age.insert(id);
      client.by_size.emplace(task.work_left(), id);
    }
  }
  client.time = std::max(client.time, fair_time_ - kMostCredit);
  if (!client.by_age.empty()) ready_clients_.emplace(client.time, task.ticket.client);
}

Policy::Turn Policy::Choose() const {
  if (!urgent_.empty()) return {*urgent_.begin()};
  const Client& client = clients_.at(ready_clients_.begin()->second);
  const TaskId oldest = *client.by_age.begin();
  const TaskId chosen = client.credit > 0 ? client.by_size.begin()->second : oldest;
  return {.task = chosen, .overtakes = chosen != oldest};
}

std::optional<Policy::Turn> Policy::BeginTurn(double now) {
  if (!has_work()) return std::nullopt;
  Turn turn = Choose();
  Task& task = tasks_.at(turn.task);
  Client& client = clients_.at(task.ticket.client);
  if (now - client.last_try > kRetryTime) SetUnmet(client, 0);
  // Time that nobody else could use is not held against a client.
  if (!task.urgent) fair_time_ = std::max(fair_time_, client.time);
  Unlist(turn.task, task, client);
  ++task.workers;
  turn.expired = task.ticket.deadline <= now;
  task.urgent |= turn.expired;
  List(turn.task, task, client);
  return turn;
}

void Policy::Charge(Client& client, const Turn& turn, double seconds) {
  client.time += seconds;
  fair_time_ += seconds / (busy_clients_ + (client.queued == 0 ? 1 : 0));
  client.credit = std::min(client.credit + (turn.overtakes ? -seconds : seconds), kMostCredit);
}

void Policy::Calibrate(const Task& task) {
  constexpr double kWeight = 0.1;
  constexpr double kMostError = 8;
  if (task.work <= 0 || task.served < kQuantum) return;
  // One that was cut short shows only that it takes at least this long. That still counts: if
  // estimates are far too low, every admitted task misses its deadline and none shows more.
  if (task.urgent && task.served < task.work * slowness_) return;
  const double error = std::clamp(task.served / task.work, 1 / kMostError, kMostError);
  slowness_ += kWeight * (error - slowness_);
}

bool Policy::EndTurn(const Turn& turn, Outcome outcome, double seconds) {
  Task& task = tasks_.at(turn.task);
  const uint64_t key = task.ticket.client;
  Client& client = clients_.at(key);
  Unlist(turn.task, task, client);
  --task.workers;
  task.served += seconds;
  task.parked = outcome == Outcome::kParked;
  task.finished |= outcome == Outcome::kFinished;
  Charge(client, turn, seconds);
  List(turn.task, task, client);
  if (!task.finished || task.workers > 0) return false;
  Calibrate(task);
  tasks_.erase(turn.task);
  if (--client.tasks == 0) {
    SetUnmet(client, 0);
    clients_.erase(key);
  }
  return true;
}

}  // namespace halfpipe
