// Reads the keys or the values of an attention, across the buffers of a concat.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

// The plan and the walks must outlive it.
class Spans {
 public:
  // Consecutive positions in one buffer.
  struct Run {
    simd::Matrix matrix;  // [position, feature]
    int64_t length = 0;
  };

  Spans(std::span<const AttentionStep::Span> spans, std::span<const Walk> walks);

  // What the query of `row` reads from `position` to the end of that position's span.
  Run RunFrom(const BandMemory& memory, int64_t row, int64_t position) const;
  // Rows read the same elements unless a multiple of this number lies between them.
  int64_t SharingRows(const LoopNest& nest) const;
  int64_t heap_bytes() const { return HeapBytes(ends_); }

 private:
  std::span<const AttentionStep::Span> spans_;
  std::span<const Walk> walks_;
  std::vector<int64_t> ends_;  // by span
};

}  // namespace halfpipe::cpu
