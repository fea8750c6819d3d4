#include "server/schedule/policy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "server/memory/byte_size.h"
#include "server/memory/memory_budget.h"

namespace halfpipe {
namespace {

using Outcome = Policy::Outcome;
constexpr double kQuantum = Policy::kQuantum;

// Devices, workers and calls in virtual time. Device 0 is the CPU, which takes the calls of a
// device that fails.
class Simulation {
 public:
  struct Job {
    uint64_t client = 0;
    double arrival = 0;
    // In seconds of one worker: the truth, and what the policy is told.
    double work = 0;
    double estimate = work;
    double deadline = kNever;
    double cancel_time = kNever;
    // It waits this long for its caller when it is half done.
    double stall = 0;
    int64_t bytes = 0;
    bool works_for_others = false;
  };
  struct Call : Job {
    std::vector<absl::StatusCode> ends;
    double end_time = kNever;
    double last_start = -kNever;
    double served = 0;
    bool fell_back = false;

    int device = 0;
    Policy::TaskId id = 0;
    double left = 0;
    int running = 0;
    bool stalled = false;
    absl::StatusCode fate = absl::StatusCode::kOk;
    Reservation memory;
  };

  Simulation(const std::vector<int>& workers, int max_queue, int64_t memory_limit = kGiB)
      : budget_(memory_limit) {
    for (const int count : workers) devices_.push_back({Policy(count, max_queue), count, count});
  }

  const Call& Add(const Job& job) {
    Call& call = *calls_.emplace_back(std::make_unique<Call>(job));
    At(job.arrival, [this, &call] { Arrive(call); });
    At(job.cancel_time, [this, &call] { Stop(call, absl::StatusCode::kCancelled); });
    return call;
  }

  void Fail(int device, double time) {
    At(time, [this, device] { devices_[device].lost = true; });
  }

  void Run() {
    for (; !events_.empty(); events_.erase(events_.begin())) {
      now_ = events_.begin()->first;
      events_.begin()->second();
      for (int device = 0; device < std::ssize(devices_); ++device) BeginTurns(device);
    }
    for (const Device& device : devices_) {
      EXPECT_TRUE(device.policy.empty());
      EXPECT_EQ(device.policy.queue_depth(), 0);
    }
    EXPECT_EQ(budget_.used_bytes(), 0);
  }

  const std::vector<std::unique_ptr<Call>>& calls() const { return calls_; }
  int deepest_queue() const { return deepest_queue_; }

 private:
  struct Device {
    Policy policy;
    int workers = 0;
    int idle = 0;
    bool lost = false;
    std::map<Policy::TaskId, Call*> calls;
  };

  void At(double time, std::function<void()> event) {
    if (time != kNever) events_.emplace(time, std::move(event));
  }

  Ticket TicketOf(const Call& call, int device) const {
    return {.client = call.client,
            .seconds = call.estimate / devices_[device].workers,
            .deadline = call.deadline,
            .works_for_others = call.works_for_others};
  }

  void Arrive(Call& call) {
    absl::StatusOr<Reservation> memory = budget_.Reserve(call.bytes, "");
    if (!memory.ok()) return End(call, memory.status().code());
    call.memory = *std::move(memory);
    const auto finish = [&](int device) {
      const Ticket ticket = TicketOf(call, device);
      return devices_[device].lost ? kNever
                                   : ticket.seconds + devices_[device].policy.ExpectedWait(ticket);
    };
    for (int device = 1; device < std::ssize(devices_); ++device) {
      if (finish(device) < finish(call.device)) call.device = device;
    }
    Submit(call);
  }

  void Submit(Call& call) {
    Device& device = devices_[call.device];
    Ticket ticket = TicketOf(call, call.device);
    ticket.admitted = call.fell_back;
    const absl::StatusOr<Policy::TaskId> id = device.policy.Submit(ticket, now_);
    if (!id.ok()) return End(call, id.status().code());
    if (!call.fell_back) deepest_queue_ = std::max(deepest_queue_, device.policy.queue_depth());
    call.id = *id;
    call.left = call.work;
    device.calls[*id] = &call;
  }

  void Stop(Call& call, absl::StatusCode fate) {
    if (!call.ends.empty()) return;
    if (call.fate == absl::StatusCode::kOk) call.fate = fate;
    devices_[call.device].policy.Expedite(call.id);
  }

  void End(Call& call, absl::StatusCode code) {
    call.ends.push_back(code);
    call.end_time = now_;
    call.memory = {};
  }

  void BeginTurns(int index) {
    Device& device = devices_[index];
    while (device.idle > 0 && device.policy.has_work()) {
      const Policy::Turn turn = *device.policy.BeginTurn(now_);
      Call& call = *device.calls.at(turn.task);
      if (call.fate == absl::StatusCode::kOk && turn.expired) {
        call.fate = absl::StatusCode::kDeadlineExceeded;
      }
      const bool can_work = call.fate == absl::StatusCode::kOk && !device.lost && !call.stalled;
      const double seconds = can_work ? std::min(call.left, kQuantum) : 0;
      if (seconds > 0) call.last_start = now_;
      call.left -= seconds;
      call.served += seconds;
      ++call.running;
      --device.idle;
      At(now_ + seconds + 1e-6, [=, this, &call] { EndTurn(index, call, turn, seconds + 1e-6); });
    }
  }

  void EndTurn(int index, Call& call, const Policy::Turn& turn, double seconds) {
    Device& device = devices_[index];
    ++device.idle;
    --call.running;
    if (call.stall > 0 && call.left < call.work / 2) {
      call.stalled = true;
      At(now_ + std::exchange(call.stall, 0), [this, &call] {
        call.stalled = false;
        devices_[call.device].policy.Wake(call.id);
      });
    }
    const bool is_over =
        call.fate != absl::StatusCode::kOk || device.lost || (call.left <= 0 && !call.stalled);
    Outcome outcome = call.stalled || is_over ? Outcome::kParked : Outcome::kYielded;
    if (is_over && call.running == 0) outcome = Outcome::kFinished;
    if (!device.policy.EndTurn(turn, outcome, seconds)) return;
    device.calls.erase(turn.task);
    if (!device.lost || call.fate != absl::StatusCode::kOk) return End(call, call.fate);
    call.device = 0;
    call.fell_back = true;
    Submit(call);
  }

  MemoryBudget budget_;
  std::vector<Device> devices_;
  std::vector<std::unique_ptr<Call>> calls_;
  std::multimap<double, std::function<void()>> events_;
  double now_ = 0;
  int deepest_queue_ = 0;
};

TEST(PolicyTest, UnderRandomEventsEveryCallEndsOnceAndMemoryBalances) {
  std::map<absl::StatusCode, int> seen;
  int fallbacks = 0;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto between = [&](double low, double high) {
      return low * std::pow(high / low, std::uniform_real_distribution()(random));
    };
    Simulation simulation({1 + seed % 4, 2, 3}, /*max_queue=*/24, /*memory_limit=*/kGiB);
    for (int i = 0; i < 400; ++i) {
      Simulation::Job job{random() % 6, i * 1e-3, between(1e-5, 0.1)};
      job.estimate = job.work * between(0.2, 5);
      job.bytes = static_cast<int64_t>(between(1e3, 2e8));
      if (random() % 4 == 0) job.deadline = job.arrival + between(1e-4, 0.5);
      if (random() % 5 == 0) job.cancel_time = job.arrival + between(1e-5, 0.1);
      if (random() % 5 == 0) job.stall = between(1e-4, 0.2);
      simulation.Add(job);
    }
    simulation.Fail(1, between(0.05, 0.3));
    if (seed % 2 == 0) simulation.Fail(2, between(0.05, 0.3));
    simulation.Run();

    for (const auto& call : simulation.calls()) {
      ASSERT_EQ(call->ends.size(), 1U);
      ++seen[call->ends[0]];
      fallbacks += call->fell_back ? 1 : 0;
      EXPECT_LT(call->last_start, call->deadline);
      EXPECT_LE(call->last_start, call->cancel_time);
      if (call->ends[0] == absl::StatusCode::kOk) {
        EXPECT_GE(call->served, call->work * (1 - 1e-9));
      } else if (call->ends[0] == absl::StatusCode::kCancelled) {
        EXPECT_LT(call->end_time, call->cancel_time + 2 * kQuantum);
      } else if (call->ends[0] == absl::StatusCode::kResourceExhausted) {
        EXPECT_EQ(call->end_time, call->arrival);
      }
    }
  }
  // OK, cancelled, too late and refused.
  EXPECT_EQ(seen.size(), 4U);
  EXPECT_GT(fallbacks, 20);
}

TEST(PolicyTest, SmallCallsOvertakeALongOneOfAnyClient) {
  Simulation simulation({4}, 100);
  simulation.Add({.client = 0, .work = 8});
  std::vector<const Simulation::Call*> small;
  small.reserve(100);
  for (int i = 0; i < 100; ++i) {
    small.push_back(&simulation.Add({i % 2U, 0.0101 * (i + 1), 1e-4}));
  }
  simulation.Run();
  for (const auto* call : small) EXPECT_LT(call->end_time - call->arrival, 1.2 * kQuantum);
}

TEST(PolicyTest, NoFloodOfSmallCallsStarvesALongOne) {
  for (const uint64_t flooder : {0, 1}) {
    Simulation simulation({2}, 50);
    const auto& slow = simulation.Add({.client = 0, .work = 0.2});
    for (int i = 0; i < 5000; ++i) simulation.Add({flooder, i * 1e-4, 5e-4});
    simulation.Run();
    // Alone it takes 0.1 s, and it is promised half of the device.
    EXPECT_LT(slow.end_time, 0.21) << flooder;
    EXPECT_LE(simulation.deepest_queue(), 50);
  }
}

TEST(PolicyTest, ClientsShareEquallyHoweverManyCallsTheyMake) {
  Simulation simulation({2}, 100);
  for (int i = 0; i < 20; ++i) simulation.Add({.client = 1, .work = 0.1});
  const auto& modest = simulation.Add({.client = 2, .work = 0.5});
  simulation.Run();
  EXPECT_NEAR(modest.end_time, 0.5, 0.01);
}

TEST(PolicyTest, AClientsEqualCallsFinishOneByOne) {
  Simulation simulation({2}, 100);
  for (int i = 0; i < 10; ++i) simulation.Add({.work = 0.1});
  simulation.Run();
  for (int i = 0; i < 10; ++i) EXPECT_NEAR(simulation.calls()[i]->end_time, 0.05 * (i + 1), 0.005);
}

TEST(PolicyTest, OverloadKeepsItsGoodputAndRefusesTheRest) {
  for (const int clients : {1, 8, 16, 40, 1000}) {
    // Ten times the 100 calls a second that two workers can serve.
    Simulation simulation({2}, 2048);
    for (int i = 0; i < 5000; ++i) {
      simulation.Add({.client = static_cast<uint64_t>(i % clients),
                      .arrival = i * 1e-3,
                      .work = 0.02,
                      .deadline = i * 1e-3 + 1});
    }
    simulation.Run();
    std::map<absl::StatusCode, int> ends;
    for (const auto& call : simulation.calls()) ++ends[call->ends.at(0)];
    EXPECT_GE(ends[absl::StatusCode::kOk], 500) << clients;
    EXPECT_LE(ends[absl::StatusCode::kDeadlineExceeded], 0) << clients;
  }
}

TEST(PolicyTest, OverloadRecoversFromEstimatesThatAreFarTooLow) {
  for (const bool in_cohorts : {false, true}) {
    Simulation simulation({2}, 2048);
    for (uint64_t i = 0; i < 4000; ++i) {
      const double arrival = static_cast<double>(i) * 5e-3;
      simulation.Add({.client = i,
                      .arrival = arrival,
                      .work = 0.1,
                      .estimate = 0.02,
                      .deadline = arrival + 1,
                      .works_for_others = in_cohorts});
    }
    simulation.Run();
    const auto served_late = [](const auto& call) {
      return call->arrival >= 10 && call->ends.at(0) == absl::StatusCode::kOk;
    };
    // Of the 200 that fit in the second half.
    EXPECT_GE(std::ranges::count_if(simulation.calls(), served_late), 180) << in_cohorts;
  }
}

TEST(PolicyTest, ACohortCorrectsOnlyLaterCohortsAndOnlyUpwards) {
  // The wait behind a task of 1 s, after cohorts of four such in which one member took every turn.
  const auto wait_after = [](double cohort_seconds, bool works_for_others) {
    Policy policy(1, 100);
    for (int i = 0; i < 100; ++i) {
      EXPECT_TRUE(policy.Submit({.seconds = 1, .works_for_others = true}, 0).ok());
      policy.EndTurn(*policy.BeginTurn(0), Outcome::kFinished, i % 4 == 0 ? cohort_seconds : 0);
    }
    EXPECT_TRUE(policy.Submit({.seconds = 1, .works_for_others = works_for_others}, 0).ok());
    return policy.ExpectedWait({.client = 1, .seconds = 100});
  };
  EXPECT_NEAR(wait_after(12, true), 3, 0.2);
  EXPECT_EQ(wait_after(12, false), 1);
  EXPECT_EQ(wait_after(1, true), 1);
  EXPECT_EQ(wait_after(1, false), 1);
}

TEST(PolicyTest, OneRefusalEachDoesNotMakeClientsAFlood) {
  Policy policy(1, 100);
  for (uint64_t client = 1; client <= 4; ++client) {
    ASSERT_TRUE(policy.Submit({.client = client, .seconds = 0.2}, 0).ok());
  }
  for (uint64_t client = 1; client <= 4; ++client) {
    ASSERT_FALSE(policy.Submit({.client = client, .seconds = 100, .deadline = 0.3}, 0).ok());
  }
  EXPECT_TRUE(policy.Submit({.client = 5, .seconds = 2, .deadline = 9}, 0).ok());
}

TEST(PolicyTest, RefusalsAreForgottenWhenTheirClientGivesUp) {
  Policy policy(1, 100);
  ASSERT_TRUE(policy.Submit({.client = 1, .seconds = 0.5}, 10).ok());
  for (int i = 0; i < 20; ++i) {
    ASSERT_FALSE(policy.Submit({.client = 1, .seconds = 1, .deadline = 10.1}, 10).ok());
  }
  const auto wait_at = [&](double now) {
    policy.EndTurn(*policy.BeginTurn(now), Outcome::kYielded, 0);
    return policy.ExpectedWait({.client = 2, .seconds = 5});
  };
  EXPECT_DOUBLE_EQ(wait_at(10.5), 5);
  EXPECT_DOUBLE_EQ(wait_at(12), 0.5);
}

TEST(PolicyTest, ATaskInALongTileStillHoldsUpOthers) {
  Policy policy(2, 8);
  ASSERT_TRUE(policy.Submit({.seconds = 1}, 0).ok());
  ASSERT_TRUE(policy.BeginTurn(0));
  policy.EndTurn(*policy.BeginTurn(0), Outcome::kParked, 0);
  EXPECT_FALSE(policy.has_work());
  EXPECT_EQ(policy.queue_depth(), 1);
  EXPECT_GT(policy.ExpectedWait({.seconds = 1}), 0);
}

TEST(PolicyTest, OneClientCannotFillTheQueue) {
  Policy policy(1, 8);
  int taken = 0;
  while (policy.Submit({.client = 1}, 0).ok()) ++taken;
  EXPECT_EQ(taken, 4);
  EXPECT_THAT(std::string(policy.Submit({.client = 1}, 0).status().message()),
              testing::HasSubstr("--max_queue"));
  EXPECT_TRUE(policy.Submit({.client = 2}, 0).ok());
  EXPECT_TRUE(policy.Submit({.client = 1, .admitted = true}, 0).ok());
}

}  // namespace
}  // namespace halfpipe
