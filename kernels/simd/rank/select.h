// Narrows the scores of a row down to candidates for its best k.
#pragma once

#include <cstdint>

#include "kernels/simd/rank/keys.h"

namespace halfpipe::simd {

// The most scores that one call can filter.
inline constexpr int64_t kMostFiltered = 2048;

// Pruning leaves from k to this many keys, since finding exactly k would take much longer.
constexpr int64_t MostKept(int64_t k) { return k + k / 4; }

// A floor is a key that at least k keys of the row precede or equal, or else Format::Last().
template <class Format>
struct SelectKernels {
  using Score = typename Format::Score;
  using Key = typename Format::Key;

  struct Pruned {
    int64_t count;
    Key floor;
  };

  // Writes the keys of `count` scores, in the order of their columns, and returns how many it
  // wrote. It leaves out most of those that follow `floor`, or that follow k of the others.
  int64_t (*filter)(const Score* scores, int64_t count, int64_t first_column, Key floor, int64_t k,
                    Key* keys);
  // Moves the lowest of `count` >= k keys to the front, in any order. `keys` needs room to sort.
  Pruned (*prune)(Key* keys, int64_t count, int64_t k);
  void (*decode)(const Key* keys, int64_t count, Score* scores, int64_t* columns);
};

// Writes the lowest key of each of `rows` rows of `count` scores, which are `pitch` scores apart.
void FindBestKeys(const float* scores, int64_t pitch, int64_t rows, int64_t count,
                  int64_t first_column, FloatKeys::Key* keys);

// For the three formats in keys.h.
template <class Format>
SelectKernels<Format> FindSelectKernels();

}  // namespace halfpipe::simd
