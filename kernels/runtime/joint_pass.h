// How a device lets several jobs share one pass over a resident weight. A Cohort drives it.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/runtime/storage.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe {

// What a job's next pass could share with other jobs.
struct Sharing {
  // Passes can be joined if these are equal. For a pass of many steps, it is the first weight.
  struct Weight {
    const Storage* storage = nullptr;
    Lines lines;

    friend bool operator==(const Weight&, const Weight&) = default;
  };

  Weight weight;
  // How many products with weights come before it in the plan. The job that is furthest behind
  // runs first, so that jobs of one program meet again after their plans have differed.
  int order = 0;
  // How many of the job's passes, from this one on, a joint pass replaces.
  int passes = 1;
};

// The next passes of several jobs, run as one. Its tiles may run in parallel, and each is bounded
// and complete on return, like a Runner's. It may be destroyed before all have run, if every member
// was cancelled.
class JointPass {
 public:
  virtual ~JointPass() = default;

  // At least 1.
  virtual int64_t tile_count() const = 0;
  virtual void RunTile(int64_t tile, int worker) = 0;
  // After the last tile. An error that one member's data caused is that member's alone.
  virtual absl::Status status(int member) const = 0;
};

}  // namespace halfpipe
