// Reduces the columns of a tall matrix, block by block, in the order that lane_kernels.h gives for
// a row. Each lane of that order's four accumulators becomes a row of memory here, called a chain.
// The rows that are left over are kept after the chains, and a ColumnKernel then reduces them all.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/tape/block_runner.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/lanes/run_kernel.h"

namespace halfpipe::cpu {

// The loops of one reduction. `op` is as for simd::FindReduceKernel().
struct ColumnLoops {
  // `operand` is the lanes' type, or a 16-bit float.
  ColumnLoops(Op op, DType operand);

  simd::LaneKernel start;          // a chain from the operand
  simd::LaneKernel add;            // the operand to a chain
  simd::LaneKernel join;           // lanes to lanes
  simd::ColumnKernel of_operands;  // for a matrix that needs no chains
  simd::ColumnKernel of_lanes;
  simd::RunKernel several;  // several rows of the operand to a chain; may be null
  Op op;
  simd::Form form;  // of the operand
  int64_t lane_bytes;
};

class ColumnChains {
 public:
  static constexpr int64_t kMostRows = 128;

  // `memory` has room for kMostRows rows of `area.columns` lanes.
  ColumnChains(const ColumnLoops& loops, const Rect& area, int64_t chains, std::byte* memory)
      : loops_(loops), area_(area), chains_(chains), memory_(memory) {}

  // Takes a result of the block that `runner` ran last. Blocks come in the order of their rows.
  void Add(const Rect& block, BlockRunner& runner, int result, simd::CacheLines prefetch) const;
  // After the last block, writes one lane for each column.
  void Finish(std::byte* out) const;

 private:
  std::byte* Row(int64_t index) const {
    return memory_ + index * area_.columns * loops_.lane_bytes;
  }
  // A round is one row for each chain. This takes the block's first rounds, several in each pass
  // over the chains, and returns how many rows that was.
  int64_t AddSeveralRounds(const Rect& block, Strip rows, bool is_dense) const;
  // The rows of the area that go to chains.
  int64_t chained() const { return area_.rows & -chains_; }

  const ColumnLoops& loops_;
  const Rect area_;
  const int64_t chains_;  // simd::ReductionChains()
  std::byte* const memory_;
};

}  // namespace halfpipe::cpu
