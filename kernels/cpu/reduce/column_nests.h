// A reduction step, rewritten as two maps for the kernel that runs it columnwise.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe::cpu {

// Both maps have the step's last outer axis as their columns. They keep the step's accesses and the
// positions of its instructions, and add to both.
//
// They talk through totals: arrays in the workspace with one lane for each row of the step. Each
// reduction has one, and so has each per-row value that is derived from reductions and then used
// for every element, such as a standard deviation.
struct ColumnNests {
  struct Level {
    std::vector<int> yields;  // in `elements`: the operands of this level's reductions
    std::vector<int> totals;  // where their results go
    std::vector<Op> ops;
    std::vector<int> stores;  // in `rows`: those that can run once the results are there
  };

  ColumnNests(const Plan& plan, const LoopNest& step);

  // Runs over every element. It loads totals in place of computing them.
  LoopNest elements;
  std::vector<int> element_stores;
  // Runs once for each row of the step. It loads the reductions' totals, and stores the others.
  LoopNest rows;
  std::vector<Level> levels;
  // By access. Total i is access `first_total + i`.
  std::vector<Buffer> buffers;
  int first_total = 0;

  int64_t total_count() const { return std::ssize(buffers) - first_total; }
  int64_t heap_bytes() const;
};

}  // namespace halfpipe::cpu
