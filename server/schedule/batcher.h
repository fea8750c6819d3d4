// Runs the calls of one device in cohorts, as a CohortPolicy tells it.
#pragma once

#include <memory>

#include "kernels/runtime/device.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

// A job that may run in a cohort. It has the errors that it would have alone, and cancelling it
// affects no other.
class BatchedJob : public JobProgress {
 public:
  // Puts the job in line, once it is sure to be given workers. RunTile() does so too, if it is
  // first. From then on other calls' workers may run it.
  virtual void Enter() = 0;
  // When RunTile() is due again after kWaitingForCaller, if no event comes first. On Now()'s clock.
  virtual double wake_time() const = 0;
  // When its wait in line ended.
  virtual double start_time() const = 0;
};

// Each call stays a task of its own, with its own deadline and share of the workers. Its turns go
// to its whole cohort, or while it waits, to the cohort ahead of it. So a client with a small share
// holds up no other.
//
// Under overload a line has many cohorts, and a worker that changed between them at every turn
// would always find its caches cold. So they lend each other turns, and each worker stays with one
// until another has fallen behind its share by a tenth of its calls' work. Thread-safe.
class Batcher {
 public:
  // `device` outlives all jobs.
  explicit Batcher(Device& device);

  static bool Suits(const Job& job, const Device::Estimate& estimate);
  std::shared_ptr<BatchedJob> Make(Job job, const Device::Estimate& estimate,
                                   JobProgress::Events events);

 private:
  class Registry;
  class DrivenCohort;
  class Member;

  std::shared_ptr<Registry> registry_;
};

}  // namespace halfpipe
