// How the rows of a product are shared among calls of a microkernel.
#pragma once

#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {

// Rows are divided evenly, so that no call has too few accumulators to hide the latency of a
// multiply-add.
class RowGroups {
 public:
  explicit RowGroups(int64_t rows)
      : size_(DivideUp(rows, simd::Microkernels::kMaxRows)),
        least_(rows / size_),
        spare_(rows % size_) {}

  int64_t size() const { return size_; }

  // Calls `multiply` with each group's part of the product, and its number of rows. `part` is
  // changed and then restored. A copy would wait for the caller's stores to it, and so for all the
  // cache misses before them.
  template <typename Multiply>
  void ForEach(simd::MicroProduct& part, Multiply multiply) const {
    const float* const a = part.a;
    float* const c = part.c;
    for (int64_t index = 0; index < size_; ++index) {
      const int64_t rows = least_ + (index < spare_ ? 1 : 0);
      multiply(part, rows);
      part.a += rows * part.a_pitch;
      part.c += rows * part.c_pitch;
    }
    part.a = a;
    part.c = c;
  }

 private:
  int64_t size_;
  int64_t least_;
  int64_t spare_;
};

}  // namespace halfpipe::cpu
