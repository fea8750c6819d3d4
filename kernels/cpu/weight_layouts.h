// Decides which resident matrices are interleaved (see Interleaving), and has them converted. No
// layout changes a bit of any result.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

struct BindingWish {
  BufferId binding = kNoBuffer;
  LayoutWish layout;
};

// For each large binding: interleaved, if the plan mostly multiplies by it, summing along its rows,
// and row-major if it mostly reads it in other ways. `base` has the wishes of Plan::base, or is
// null. They hold for the bindings that only shared steps read.
std::vector<BindingWish> WishesOf(const Plan& plan, const std::vector<BindingWish>* base);

// Casts one job's votes, and does the conversions that are then due. It skips a matrix that another
// call is reading, and leaves the rest of a large model to the next jobs.
class Rearranger {
 public:
  Rearranger(const Job& job, const std::vector<BindingWish>& wishes);

  // Does a bounded piece of the work. Returns false if none was left.
  bool Step();

 private:
  const Job& job_;
  std::vector<BindingWish> due_;
  int64_t allowance_bytes_ = 128 << 20;
};

}  // namespace halfpipe::cpu
