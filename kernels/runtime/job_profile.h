// What a device measures of each step of a job.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/base/mutex.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/tensor/non_finite.h"

namespace halfpipe {

// Thread-safe.
class JobProfile {
 public:
  struct Measures {
    double seconds = 0;  // summed over workers, without the time of counting
    NonFinite written;
  };

  explicit JobProfile(const Plan& plan) : steps_(plan.kernel_count()) {
    size_t first = 0;
    first_steps_.reserve(plan.stages.size());
    for (const Stage& stage : plan.stages) {
      first_steps_.push_back(first);
      first += stage.steps.size();
    }
  }

  // `step` counts within the stage.
  void Add(int stage, size_t step, const Measures& more) {
    const MutexLock lock(mutex_);
    Measures& sum = steps_[first_steps_[stage] + step];
    sum.seconds += more.seconds;
    sum.written += more.written;
  }

  // `kernel` counts the steps of all stages, as `explain` does.
  Measures Of(size_t kernel) const {
    const MutexLock lock(mutex_);
    return steps_[kernel];
  }

 private:
  std::vector<size_t> first_steps_;  // by stage
  mutable Mutex mutex_;
  std::vector<Measures> steps_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
