// The innermost loop of a matrix product.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/simd/lookahead.h"

namespace halfpipe::simd {

// c += a @ panel, for a number of rows and of vectors of columns that the microkernel fixes. Each
// element is one chain of multiply-adds in the order of the depth, so no choice of microkernel, and
// no cut of the depth into several calls, changes its bits.
struct MicroProduct {
  const float* a = nullptr;
  int64_t a_pitch = 0;
  const float* panel = nullptr;  // dense, and aligned to a vector
  int64_t depth = 0;
  float* c = nullptr;
  int64_t c_pitch = 0;
  bool starts_chain = false;  // from zero, not from `c`
};

// A microkernel gives its lookahead a beat for this many steps in depth.
inline constexpr int64_t kDepthPerBeat = 8;

struct Microkernels {
  using Kernel = void (*)(const MicroProduct& product, Lookahead& ahead);
  static constexpr int kMaxRows = 6;
  static constexpr int kVectorLimit = 4;

  int64_t lanes = 0;
  int64_t max_vectors = 0;
  // By the number of vectors and then of rows, each less one.
  std::array<std::array<Kernel, kMaxRows>, kVectorLimit> kernels = {};
  // Chains as above, but each lane has its own pair of factors: sums[lane] += a[k][lane] *
  // b[k][lane] for one vector of lanes.
  void (*multiply_lanes)(const float* a, const float* b, int64_t depth, float* sums) = nullptr;
};

const Microkernels& BestMicrokernels();

}  // namespace halfpipe::simd
