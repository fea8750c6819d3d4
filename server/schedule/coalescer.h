// Runs calls that wait for the same resident weights as one job, which reads them once.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/runtime/device.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

// Calls that run together are a cohort. A call is never delayed to fill one: it waits only while an
// earlier cohort with the same plan and weights is running, and then starts with all the calls that
// arrived meanwhile. Thread-safe.
class Coalescer {
 public:
  // `device` must compute the same bits for a row whatever other rows are in the job, and must
  // outlive all executions.
  explicit Coalescer(Device& device);

  // Whether the job is short, and limited by the memory bandwidth for reading its weights.
  static bool Suits(const Job& job, const Device::Estimate& estimate);
  // What such a job needs beyond its estimate, for its copies of inputs and outputs.
  static int64_t ExtraBytes(const Job& job);

  // The job has the same results and errors as if it ran alone, and cancelling it affects no other.
  std::shared_ptr<JobProgress> Join(Job job, JobProgress::Events events);

 private:
  struct Queues;
  class Cohort;
  class Member;

  std::shared_ptr<Queues> queues_;
};

}  // namespace halfpipe
