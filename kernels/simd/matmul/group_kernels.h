// The microkernels that multiply a few rows by interleaved weights, in place. A group's layout
// is already that of a panel, so they only widen it, in registers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "halfpipe/dtype.h"

namespace halfpipe::simd {

// c = a @ b, where `b` is several groups of 16 columns, each anywhere in memory. Each element is
// one chain of multiply-adds in the order of the depth, as in a MicroProduct. Pitches are in
// floats.
struct GroupProduct {
  static constexpr int kMostGroups = 8;

  const float* a = nullptr;
  int64_t a_pitch = 0;
  int64_t depth = 0;
  std::array<const std::byte*, kMostGroups> b = {};
  float* c = nullptr;
  int64_t c_pitch = 0;
  std::array<int64_t, kMostGroups> c_columns = {};  // where each group's sums go in a row of `c`
};

struct GroupKernels {
  using Kernel = void (*)(const GroupProduct& product);
  struct ForRows {
    // As many as the registers and the CPU's memory streams allow.
    int groups = 0;
    Kernel kernel = nullptr;
  };
  static constexpr int kRowLimit = 9;

  // How far ahead a kernel prefetches, also past the end of a group into the one that follows it.
  // With more rows it has fewer streams, and must look further along each.
  static constexpr int64_t AheadBytes(int64_t rows) { return rows > 2 ? 2048 : 512; }

  int most_rows = 0;                            // 0 without SIMD
  std::array<ForRows, kRowLimit> by_rows = {};  // indexed by rows - 1
};

const GroupKernels& BestGroupKernels(DType dtype);

}  // namespace halfpipe::simd
