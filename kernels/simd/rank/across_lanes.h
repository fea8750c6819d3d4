// Ranks many rows at once, one in each lane. NaN comes first, and ties go to the lowest column.
#pragma once

#include <cstdint>
#include <type_traits>

namespace halfpipe::simd {

inline constexpr int64_t kLongestShortRow = 256;

template <typename Score>
struct AcrossLanesKernels {
  // As wide as a score, so that one mask selects both.
  using Column = std::conditional_t<sizeof(Score) == sizeof(int32_t), int32_t, int64_t>;

  // Writes the best k scores of each row, best first, and their columns. All three arrays are
  // dense. The time grows with `length` times k.
  void (*rank_short_rows)(const Score* scores, int64_t rows, int64_t length, int64_t k, Score* best,
                          int64_t* columns);
  // `scores` is one column of some rows. Those that beat their row's best so far replace it.
  void (*keep_best)(const Score* scores, int64_t rows, Column column, Score* best, Column* columns);
};

// For float and int64_t.
template <typename Score>
AcrossLanesKernels<Score> FindAcrossLanesKernels();

}  // namespace halfpipe::simd
