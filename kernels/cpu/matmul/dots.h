// Products whose sums share no operand, so that only different sums can fill a vector.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

// The first `count` elements of the diagonal of a @ b, with the bits that Multiply() gives a single
// chain. The memory is the calling thread's until its next call.
absl::StatusOr<float*> DotProducts(const simd::Matrix& a, const simd::Matrix& b, int64_t count,
                                   int64_t depth);

}  // namespace halfpipe::cpu
