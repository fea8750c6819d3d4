// Batches of matrices so small that setting up a product for each would take longer than it.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/cpu/matmul/panels.h"

namespace halfpipe::cpu {

struct Batch {
  Product first;
  int64_t count = 0;
  // From one matrix to the next, in elements.
  int64_t a_stride = 0;
  int64_t b_stride = 0;
};

// How many such products MultiplyBatch() takes at once, or 0 if they are too large for it.
int64_t MostInBatch(const Product& product);

// As Multiply(), and with the same bits. The rows of the results follow each other.
absl::StatusOr<Strip> MultiplyBatch(const Batch& batch);

}  // namespace halfpipe::cpu
