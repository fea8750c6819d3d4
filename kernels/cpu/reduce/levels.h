// What the kernels that reduce in several passes have in common.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/compiler/plan/tape.h"

namespace halfpipe::cpu {

// A row longer than this is reduced in segments, whose results are then combined in order.
inline constexpr int64_t kLongestRow = 8192;
inline constexpr int64_t kSegment = 1024;

// The total of a row of floats, from the sums of its segments.
inline float SumOfSegments(const float* sums, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += sums[i];
  return static_cast<float>(total);
}

// For each instruction, the length of the longest chain of reductions that ends at it.
inline std::vector<size_t> ReductionDepths(const Tape& tape) {
  std::vector<size_t> depths(tape.size(), 0);
  for (size_t index = 0; index < tape.size(); ++index) {
    for (const int operand : tape[index].operands) {
      if (operand >= 0) depths[index] = std::max(depths[index], depths[operand]);
    }
    if (tape[index].kind == Instruction::Kind::kReduce) ++depths[index];
  }
  return depths;
}

// Groups the reductions by depth: those of level n need results of level n - 1.
inline std::vector<std::vector<int>> ReductionsByLevel(const Tape& tape) {
  const std::vector<size_t> depths = ReductionDepths(tape);
  std::vector<std::vector<int>> levels(std::ranges::max(depths));
  for (int index = 0; index < std::ssize(tape); ++index) {
    if (tape[index].kind == Instruction::Kind::kReduce) levels[depths[index] - 1].push_back(index);
  }
  return levels;
}

}  // namespace halfpipe::cpu
