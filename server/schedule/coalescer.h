// Runs calls that wait for the same resident weights as one job, which reads them once.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/runtime/device.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

// A call never waits for company. It waits only while an earlier cohort of the same program is
// passing over the same weights, and then starts with all who came meanwhile. Thread-safe.
class Coalescer {
 public:
  // A row's bits on `device` must not depend on the other rows. It outlives all executions.
  explicit Coalescer(Device& device);

  // Whether the job is short and bound by reading its weights.
  static bool Suits(const Job& job, const Device::Estimate& estimate);
  // What such a job needs beyond its estimate, for its copies of inputs and outputs.
  static int64_t ExtraBytes(const Job& job);

  // The job gives the results and errors that it would alone. Cancelling it harms no other.
  std::shared_ptr<JobProgress> Join(Job job, JobProgress::Events events);

 private:
  struct Queues;
  class Cohort;
  class Member;

  std::shared_ptr<Queues> queues_;
};

}  // namespace halfpipe
