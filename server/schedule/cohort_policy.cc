#include "server/schedule/cohort_policy.h"

#include <algorithm>

#include "kernels/base/check.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe {

CohortPolicy::Key CohortPolicy::KeyOf(const Call& call) {
  constexpr int64_t kFewRows = 4;
  return {call.weight, call.elements, call.rows <= kFewRows};
}

CohortPolicy::Decision CohortPolicy::Arrive(const Call& call, double now) {
  if (!lines_.contains(KeyOf(call))) {
    std::erase_if(lines_, [now](const auto& entry) {
      const Line& line = entry.second;
      return line.waiting.empty() && line.running.empty() && now >= line.end + line.seconds;
    });
  }
  Line& line = lines_[KeyOf(call)];
  line.waiting.push_back({call, now + PatienceFor(call.seconds)});
  return Decide(line, now);
}

CohortPolicy::Decision CohortPolicy::Poll(const Call& call, double now) {
  return Decide(lines_.at(KeyOf(call)), now);
}

CohortPolicy::Decision CohortPolicy::Leave(const Call& call, CohortId cohort, double now) {
  Line& line = lines_.at(KeyOf(call));
  if (cohort == 0) {
    std::erase_if(line.waiting, [&](const Call& waiting) { return waiting.id == call.id; });
  } else if (Running& running = line.running.at(cohort); --running.members == 0) {
    line.expected = running.joined + static_cast<int>(line.waiting.size());
    line.end = now;
    line.seconds = now - running.start;
    line.running.erase(cohort);
  }
  return Decide(line, now);
}

double CohortPolicy::StartTime(const Line& line) {
  double time = kNever;
  for (const Waiting& call : line.waiting) {
    time = std::min(time, call.latest_start);
    if (line.running.empty())
      time = std::min(time, line.end + std::min(kWait * line.seconds, call.seconds));
  }
  return time;
}

CohortPolicy::CohortId CohortPolicy::Place(Line& line, double now) {
  // More than kAmpleRows are not worth a wait or a detour.
  const int calls = static_cast<int>(line.waiting.size());
  int64_t rows = 0;
  for (const Call& call : line.waiting) rows += call.rows;

  CohortId id = 0;
  if (calls < kMostCalls && rows < kMostRows && now < StartTime(line)) {
    if (!line.running.empty()) {
      const auto& [newest, running] = *line.running.rbegin();
      const bool has_room =
          running.joined + calls <= kMostCalls && running.rows < kAmpleRows && rows < kAmpleRows;
      if (!has_room || now >= running.open_until) return 0;
      id = newest;
    } else if (calls < line.expected && rows < kAmpleRows) {
      return 0;
    }
  }
  if (id == 0) {
    id = ++last_cohort_;
    const double estimate = line.waiting.front().seconds;
    const double seconds =
        now < line.end + line.seconds ? std::min(line.seconds, PatienceFor(estimate)) : estimate;
    line.running[id] = {.start = now, .open_until = now + kLateEntry * seconds};
  }
  Running& running = line.running.at(id);
  running.members += calls;
  running.joined += calls;
  running.rows += rows;
  HP_DCHECK(running.joined <= kMostCalls);
  return id;
}

CohortPolicy::Decision CohortPolicy::Decide(Line& line, double now) {
  Decision decision;
  if (line.waiting.empty()) return decision;
  decision.cohort = Place(line, now);
  for (const Call& call : line.waiting) {
    (decision.cohort != 0 ? decision.joining : decision.waiting).push_back(call.id);
  }
  if (decision.cohort != 0) {
    line.waiting.clear();
    return decision;
  }
  if (!line.running.empty()) decision.ahead = line.running.begin()->first;
  decision.poll_time = StartTime(line);
  return decision;
}

}  // namespace halfpipe
