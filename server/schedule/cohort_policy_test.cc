#include "server/schedule/cohort_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <vector>

namespace halfpipe {
namespace {

// Callers and cohorts in virtual time. A cohort takes one second for its weights and a little for
// each row, and a late member adds what it had to catch up.
class CohortSimulation {
 public:
  static constexpr double kSecondsPerRow = 0.02;

  struct Caller {
    double start = 0;
    int calls = 1;
    double pause = 0;  // between a reply and the next call
    int64_t rows = 1;
    const void* weight = nullptr;
    double patience = kNever;  // it cancels each call after this long
    double delay = 0;          // what it adds to its cohort's time, beyond its estimate
  };
  struct Call {
    CohortPolicy::Call known;
    Caller caller;
    double arrival = 0;
    double start = kNever;
    double end = kNever;
    CohortPolicy::CohortId cohort = 0;
  };

  void Add(const Caller& caller) {
    if (caller.calls > 0) events_.emplace(caller.start, [this, caller] { Arrive(caller); });
  }

  void Run() {
    for (; !events_.empty(); events_.erase(events_.begin())) {
      now_ = events_.begin()->first;
      events_.begin()->second();
    }
    for (const auto& [id, call] : calls) EXPECT_NE(call.end, kNever) << "call " << id;
  }

  double now() const { return now_; }

  struct Cohort {
    double start = 0;
    double end = 0;
    std::vector<CohortPolicy::CallId> members;
  };
  CohortPolicy policy;
  std::map<CohortPolicy::CallId, Call> calls;
  std::map<CohortPolicy::CohortId, Cohort> cohorts;

 private:
  void Arrive(const Caller& caller) {
    const CohortPolicy::CallId id = calls.size() + 1;
    Call& call = calls[id] = {{id, caller.weight, caller.rows, /*seconds=*/1}, caller, now_};
    if (caller.patience != kNever) {
      events_.emplace(now_ + caller.patience, [this, &call] { End(call); });
    }
    Apply(policy.Arrive(call.known, now_));
  }

  void End(Call& call) {
    if (call.end != kNever) return;
    call.end = now_;
    Apply(policy.Leave(call.known, call.cohort, now_));
    Caller next = call.caller;
    next.start = now_ + next.pause;
    --next.calls;
    Add(next);
  }

  void Apply(const CohortPolicy::Decision& decision) {
    for (const CohortPolicy::CallId id : decision.waiting) {
      EXPECT_LE(decision.poll_time, calls.at(id).arrival + CohortPolicy::PatienceFor(1));
      events_.emplace(decision.poll_time, [this, &call = calls.at(id)] {
        if (call.cohort == 0 && call.end == kNever) Apply(policy.Poll(call.known, now_));
      });
    }
    if (decision.joining.empty()) return;
    const auto [entry, is_new] = cohorts.try_emplace(decision.cohort, Cohort{now_, now_ + 1});
    Cohort& cohort = entry->second;
    cohort.end += now_ - cohort.start;
    for (const CohortPolicy::CallId id : decision.joining) {
      Call& call = calls.at(id);
      EXPECT_TRUE(call.cohort == 0 && call.end == kNever);
      call.cohort = decision.cohort;
      call.start = now_;
      cohort.end += kSecondsPerRow * static_cast<double>(call.known.rows) + call.caller.delay;
      cohort.members.push_back(id);
    }
    events_.emplace(cohort.end, [this, &cohort] {
      if (now_ < cohort.end) return;
      for (const CohortPolicy::CallId id : std::vector(cohort.members)) End(calls.at(id));
    });
  }

  double now_ = 0;
  std::multimap<double, std::function<void()>> events_;
};

TEST(CohortPolicyTest, ALoneCallerNeverWaits) {
  for (const double pause : {0.0, 0.05, 3.0}) {
    CohortSimulation simulation;
    simulation.Add({.calls = 20, .pause = pause});
    simulation.Run();
    for (const auto& [id, call] : simulation.calls) EXPECT_EQ(call.start, call.arrival);
  }
}

TEST(CohortPolicyTest, ConversationsThatStartApartEndUpInOneCohort) {
  // The slowest callers return only after the wait, and must catch up.
  for (const double slowest : {0.08, 0.25}) {
    CohortSimulation simulation;
    for (int caller = 0; caller < 8; ++caller) {
      simulation.Add({.start = 0.3 * caller, .calls = 30, .pause = slowest * (caller + 1) / 8});
    }
    simulation.Run();
    EXPECT_LE(simulation.cohorts.size(), 34) << slowest;
  }
}

TEST(CohortPolicyTest, OnlyACohortThatHasJustBegunTakesInANewcomer) {
  CohortSimulation simulation;
  for (const double start : {0.0, 0.2, 0.3}) simulation.Add({.start = start});
  simulation.Run();
  EXPECT_EQ(simulation.calls.at(2).cohort, simulation.calls.at(1).cohort);
  EXPECT_GE(simulation.calls.at(3).start, simulation.calls.at(1).end);
}

TEST(CohortPolicyTest, ACallerThatStaysAwayCostsATenthOfACohortOnce) {
  CohortSimulation simulation;
  simulation.Add({.calls = 20, .pause = 0.01});
  simulation.Add({.start = 0.5, .calls = 5, .pause = 0.01});
  simulation.Run();
  std::vector<double> waits;
  for (const auto& [id, call] : simulation.calls) {
    const bool is_alone = simulation.cohorts.at(call.cohort).members.size() == 1;
    if (is_alone && call.start > call.arrival) waits.push_back(call.start - call.arrival);
  }
  ASSERT_EQ(waits.size(), 1);
  EXPECT_NEAR(waits[0] + 0.01, 0.1 * (1 + 2 * CohortSimulation::kSecondsPerRow), 1e-9);
}

TEST(CohortPolicyTest, ASlowCohortDelaysOthersByNoMoreThanTheirOwnTimeAllows) {
  CohortSimulation simulation;
  simulation.Add({.delay = 100});
  simulation.Add({.start = 30});
  simulation.Add({.start = 31});
  simulation.Add({.start = 101.5});
  simulation.Run();
  EXPECT_EQ(simulation.calls.at(2).start, 30 + CohortPolicy::PatienceFor(1));
  EXPECT_EQ(simulation.calls.at(3).cohort, simulation.calls.at(2).cohort);
  EXPECT_LE(simulation.calls.at(4).start, 101.5 + 1);
}

TEST(CohortPolicyTest, NeitherAPromptNorAnotherModelDelaysAToken) {
  const int other_model = 0;
  CohortSimulation simulation;
  simulation.Add({.calls = 10, .rows = 60});
  simulation.Add({.start = 0.2, .calls = 10, .weight = &other_model});
  simulation.Add({.start = 0.5, .calls = 10});
  simulation.Run();
  for (const auto& [id, call] : simulation.calls) EXPECT_EQ(call.start, call.arrival);
}

TEST(CohortPolicyTest, CallsThatJoinAndLeaveAtRandomAllEndInBoundedCohorts) {
  const std::vector<int> models(3);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](double most) {
      return std::uniform_real_distribution(0.0, most)(random);
    };
    CohortSimulation simulation;
    for (uint64_t caller = 0; caller < 5 + 6 * seed; ++caller) {
      simulation.Add({.start = up_to(10),
                      .calls = static_cast<int>(1 + random() % 8),
                      .pause = up_to(0.4),
                      .rows = random() % 3 > 0 ? 1 : static_cast<int64_t>(1 + random() % 64),
                      .weight = &models[random() % models.size()],
                      .patience = random() % 4 == 0 ? up_to(2) : kNever});
    }
    simulation.Run();

    double longest = 0;
    for (const auto& [id, cohort] : simulation.cohorts) {
      std::set<const void*> weights;
      int64_t rows = 0;
      for (const CohortPolicy::CallId member : cohort.members) {
        weights.insert(simulation.calls.at(member).known.weight);
        rows += simulation.calls.at(member).known.rows;
      }
      EXPECT_EQ(weights.size(), 1);
      EXPECT_LE(cohort.members.size(), CohortPolicy::kMostCalls);
      EXPECT_LT(rows, CohortPolicy::kMostRows + 64);
      longest = std::max(longest, cohort.end - cohort.start);
    }
    for (const auto& [id, call] : simulation.calls) {
      EXPECT_LE(std::min(call.start, call.end), call.arrival + CohortPolicy::PatienceFor(1));
    }
    // A new line clears out those that have gone quiet.
    simulation.policy.Arrive({}, simulation.now() + longest);
    EXPECT_EQ(simulation.policy.line_count(), 1);
  }
}

}  // namespace
}  // namespace halfpipe
