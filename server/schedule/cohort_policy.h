// Which calls run together as a cohort, and when one starts. Like Policy, it owns no thread, lock
// or clock, so tests can simulate it.
//
// Calls that read the same weights form a line. A call that finds its line idle starts at once.
// A newcomer joins a cohort that has only just begun, and catches up. Later ones wait, and start
// together when it ends, when they fill one, or when one of them runs out of patience.
//
// The callers of a cohort, such as conversations, often come straight back. So the next cohort
// waits for them for up to a tenth of the last one's time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "server/schedule/policy.h"

namespace halfpipe {

class CohortPolicy {
 public:
  using CallId = uint64_t;
  using CohortId = uint64_t;  // never 0

  static constexpr int kMostCalls = 32;
  // A cohort is full with this many rows. More would delay its members, and be no more efficient.
  static constexpr int64_t kMostRows = 384;
  // How long a cohort waits for callers to return, as a part of the last one's time.
  static constexpr double kWait = 0.1;
  // For how long it takes in newcomers, as a part of the time that it is expected to take.
  static constexpr double kLateEntry = 0.25;

  // The longest that a call waits in line, from its estimated time alone. After that it starts
  // beside the cohorts ahead of it, and so gets its fair share of the workers however slow those
  // are.
  static double PatienceFor(double seconds) { return std::max(5 * seconds, 5e-3); }

  struct Call {
    CallId id = 0;
    const void* weight = nullptr;
    int64_t rows = 1;
    double seconds = 0;  // its estimated time alone
    // Of all the weights that it reads. This tells programs apart, and does not vary with sizes.
    double elements = 0;
  };
  // What follows from an event, in the line of the call that it was about.
  struct Decision {
    // These calls join this cohort, which may be new.
    std::vector<CallId> joining;
    CohortId cohort = 0;
    // These calls go on waiting: for the cohort `ahead` to end, if that is not 0, or for Poll() at
    // `poll_time`.
    std::vector<CallId> waiting;
    CohortId ahead = 0;
    double poll_time = kNever;
  };

  // Names a line. Calls of a few rows, such as tokens, have their own, so that no prompt delays
  // them.
  using Key = std::tuple<const void*, double, bool>;

  static Key KeyOf(const Call& call);

  Decision Arrive(const Call& call, double now);
  Decision Poll(const Call& call, double now);
  // The call has finished, is cancelled, or goes on alone. `cohort` is 0 if it was waiting.
  Decision Leave(const Call& call, CohortId cohort, double now);

  size_t line_count() const { return lines_.size(); }

 private:
  struct Waiting : Call {
    double latest_start = 0;
  };
  struct Running {
    double start = 0;
    int members = 0;  // that have not left
    int joined = 0;
    int64_t rows = 0;
    double open_until = 0;  // for newcomers
  };
  struct Line {
    std::vector<Waiting> waiting;
    std::map<CohortId, Running> running;
    // Of the last cohort that ended: its callers and those that waited for it, and its times.
    int expected = 0;
    double end = 0;
    double seconds = 0;
  };

  Decision Decide(Line& line, double now);
  // When the waiting calls start, unless an event comes first.
  static double StartTime(const Line& line);
  // The cohort that the waiting calls join now, or 0.
  CohortId Place(Line& line, double now);

  std::map<Key, Line> lines_;
  CohortId last_cohort_ = 0;
};

}  // namespace halfpipe
