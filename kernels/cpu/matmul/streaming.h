// Products of so few rows that reading `b` is most of the work.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/cpu/matmul/panels.h"

namespace halfpipe::cpu {

// For a product of one chain. Writes the sums of as many leading columns as are quicker to compute
// with `b` read in place, and returns how many that is: often none.
absl::StatusOr<int64_t> MultiplyInPlace(const Product& product, float* sums, int64_t pitch);

}  // namespace halfpipe::cpu
