// The profile of one call: what its device measured, in the terms of its program.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/job_profile.h"
#include "server/memory/memory_budget.h"

namespace halfpipe {

// Not thread-safe.
class CallProfile {
 public:
  struct Kernel {
    std::string description;
    int line = 0;
    double flops = 0;
    int64_t bytes = 0;
    JobProfile::Measures measures;
  };

  // Reserves all the memory that the profile will take, for as long as it lives.
  static absl::StatusOr<std::shared_ptr<CallProfile>> Make(const Plan& plan, MemoryBudget& budget);

  // A copy of `job` that is measured. What any earlier one measured is dropped.
  Job Measuring(Job job);
  // After that job has succeeded on `device`. `program` is the text of its plan.
  void Finish(const Plan& plan, const Device& device, absl::string_view program);

  // These two are known from the start.
  int kernel_count() const { return kernel_count_; }
  int64_t most_description_bytes() const;
  // After Finish(), in the order of `explain`.
  const std::vector<Kernel>& kernels() const { return kernels_; }

 private:
  Reservation charge_;
  int kernel_count_ = 0;
  std::shared_ptr<JobProfile> measured_;
  std::vector<Kernel> kernels_;
};

}  // namespace halfpipe
