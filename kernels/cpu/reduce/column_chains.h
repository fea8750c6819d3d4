// Reduces the columns of a tall matrix, block by block, in the order that lane_kernels.h gives for
// a row. Each lane of that order's four accumulators becomes a row of memory here, called a chain.
// The rows that are left over are kept after the chains, and a ColumnKernel then reduces them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/tape/block_runner.h"
#include "kernels/simd/lanes/lane_kernels.h"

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
  Op op;
  int64_t lane_bytes;
};

// Adds blocks of at most `most_rows` rows that cover `area`. All the rows of some chains come
// before those of the next, so that the chains in use stay in L1. No block crosses a multiple of
// `plane_rows`.
void ListChainBlocks(const Rect& area, int64_t most_rows, int64_t plane_rows,
                     std::vector<Rect>& blocks);

class ColumnChains {
 public:
  static constexpr int64_t kMostRows = 128;

  // `memory` has room for kMostRows rows of `area.columns` lanes.
  ColumnChains(const ColumnLoops& loops, const Rect& area, int64_t chains, std::byte* memory)
      : loops_(loops), area_(area), chains_(chains), memory_(memory) {}

  // Takes a result of the block that `runner` ran last.
  void Add(const Rect& block, BlockRunner& runner, int result, simd::CacheLines prefetch) const;
  // After the last block, writes one lane for each column.
  void Finish(std::byte* out) const;

 private:
  std::byte* Row(int64_t index) const {
    return memory_ + index * area_.columns * loops_.lane_bytes;
  }
  // The rows of the area that go to chains.
  int64_t chained() const { return area_.rows & -chains_; }

  const ColumnLoops& loops_;
  const Rect area_;
  const int64_t chains_;  // simd::ReductionChains()
  std::byte* const memory_;
};

}  // namespace halfpipe::cpu
