#include "server/schedule/policy.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// Waking another worker pays off only for about this much work.
constexpr double kWorkPerWorker = 25e-6;
// Caps both how far a client's virtual time may lag, and its credit for overtaking.
constexpr double kMostCredit = 4 * Policy::kQuantum;
// A task that would wait less than this is admitted, however near its deadline.
constexpr double kTolerableWait = 0.25;
// A task is refused if it would wait for more than this fraction of the time to its deadline. The
// rest is a margin, because estimates are rough.
constexpr double kMostWaitOfDeadline = 0.75;
// A refused client that has not tried again for this long has given up.
constexpr double kRetryTime = 1;
// No estimate is corrected by more than this factor.
constexpr double kMostError = 8;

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
  // Its own client's smaller tasks go first. The client's oldest task gets half of the share, which
  // is as much again as those and this one take.
  double ahead = 0;
  if (const auto own = clients_.find(ticket.client); own != clients_.end()) {
    for (const auto& [work_left, id] : own->second.by_size) {
      if (work_left > work) break;
      ahead += work_left;
    }
    ahead = std::min(own->second.backlog, 2 * ahead + work);
  }
  // Meanwhile each other client gets an equal share, if it has that much work.
  double wait = ahead;
  for (const auto& [key, client] : clients_) {
    if (key == ticket.client || client.queued == 0) continue;
    wait += std::min(client.backlog + client.unmet, ahead + work);
  }
  return wait * slowness_ / workers_;
}

absl::StatusOr<Policy::TaskId> Policy::Submit(Ticket ticket, double now) {
  const double correction = ticket.works_for_others ? CohortCorrection() : 1;
  ticket.seconds *= correction;
  if (!ticket.admitted) {
    const absl::Status verdict = Admit(ticket, now);
    if (const auto known = clients_.find(ticket.client); known != clients_.end()) {
      // Capped, because one huge refused task says little about what its client will get admitted.
      Client& client = known->second;
      const double work = std::min(ticket.seconds * workers_, client.backlog);
      SetUnmet(client, verdict.ok() ? 0 : client.unmet + work);
      client.last_try = now;
    }
    HP_RETURN_IF_ERROR(verdict);
  }
  // A new client starts a quantum behind in virtual time, so that its first turn comes soon.
  const auto [place, is_new] = clients_.try_emplace(ticket.client);
  Client& client = place->second;
  if (is_new) {
    client.time = fair_time_ - kQuantum;
    client.credit = kMostCredit;
  }
  ++client.tasks;
  const TaskId id = ++last_id_;
  Task& task =
      tasks_[id] = {ticket, ticket.seconds * std::min(workers_, ticket.max_workers), correction};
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
  HP_DCHECK(client.queued > 0 && queued_ >= client.queued && busy_clients_ > 0);
  urgent_.erase(id);
  client.by_age.erase(id);
  client.by_size.erase({task.work_left(), id});
  // A set's key must not have changed since List(), or its entry would stay behind.
  HP_DCHECK(client.by_size.size() == client.by_age.size());
  // An empty backlog is reset to exactly 0, so that rounding errors do not accumulate.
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
  HP_DCHECK(!client.by_age.empty());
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
  // This client has the least virtual time of those that can run, so the system's catches up with
  // it. Otherwise a client would be penalized for using workers that nobody else wanted.
  if (!task.urgent) fair_time_ = std::max(fair_time_, client.time);
  Unlist(turn.task, task, client);
  HP_DCHECK(task.queued() && !task.parked);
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
  // A task that was cut short gives only a lower bound, which counts if it is above the expected
  // time. Otherwise estimates that are far too low would never be corrected, because every admitted
  // task would be cut short by its deadline.
  if (task.urgent && task.served < task.work * slowness_) return;
  if (task.ticket.works_for_others) {
    // Slow enough to span the largest cohort, all of whose turns one member may have taken.
    constexpr double kDecay = 0.97;
    cohorts_served_ = kDecay * cohorts_served_ + task.served;
    cohorts_work_ = kDecay * cohorts_work_ + task.work / task.correction;
    return;
  }
  if (task.work <= 0 || task.served < kQuantum) return;
  const double error = std::clamp(task.served / task.work, 1 / kMostError, kMostError);
  slowness_ += kWeight * (error - slowness_);
}

double Policy::CohortCorrection() const {
  // As if this much work had gone as expected, so that a few brief tasks prove nothing.
  constexpr double kPriorWork = 0.1;
  const double error = (cohorts_served_ + kPriorWork) / (cohorts_work_ * slowness_ + kPriorWork);
  return std::clamp(error, 1.0, kMostError);
}

bool Policy::EndTurn(const Turn& turn, Outcome outcome, double seconds) {
  Task& task = tasks_.at(turn.task);
  const uint64_t key = task.ticket.client;
  Client& client = clients_.at(key);
  Unlist(turn.task, task, client);
  HP_DCHECK(task.workers > 0);
  --task.workers;
  task.served += seconds;
  switch (outcome) {
    case Outcome::kYielded:
      task.parked = false;
      break;
    case Outcome::kParked:
      task.parked = true;
      break;
    case Outcome::kFinished:
      task.parked = false;
      task.finished = true;
      break;
  }
  Charge(client, turn, seconds);
  List(turn.task, task, client);
  if (!task.finished || task.workers > 0) return false;
  Calibrate(task);
  tasks_.erase(turn.task);
  if (--client.tasks == 0) {
    HP_DCHECK(client.queued == 0 && client.by_age.empty());
    SetUnmet(client, 0);
    clients_.erase(key);
  }
  HP_DCHECK(!tasks_.empty() || (clients_.empty() && !has_work() && queued_ == 0 &&
                                busy_clients_ == 0 && unmet_clients_ == 0));
  return true;
}

}  // namespace halfpipe
