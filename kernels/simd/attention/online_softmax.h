// The loops of an online softmax: one that takes a row's scores a block at a time.
#pragma once

#include <cstdint>

#include "kernels/base/arithmetic.h"

namespace halfpipe::simd {

// For each of some queries, all that attention needs to remember of a range of keys: the highest
// score, the sum of the weights exp(score - highest), and the sum of the values under those
// weights. The highest score is at least the lowest finite float, so that -inf has the weight 0.
struct Summaries {
  // No target has longer vectors.
  static constexpr int64_t kPadding = 16;

  // The floats of one summary, for values of `width` features.
  static constexpr int64_t PitchFor(int64_t width) { return RoundUp(width, kPadding) + kPadding; }

  int64_t pitch() const { return PitchFor(width); }
  Summaries From(int64_t row) const { return {data + row * pitch(), width}; }
  // Padded to whole vectors.
  float* values() const { return data; }
  float& highest() const { return data[pitch() - kPadding]; }
  float& weight() const { return data[pitch() - kPadding + 1]; }

  float* data = nullptr;
  int64_t width = 0;
};

struct OnlineSoftmax {
  // Replaces `count` >= 1 dot products by their weights, and sets the highest score and the weight
  // of `summary`. `dots` and `mask` are padded to whole vectors. The weights are summed in the lane
  // of their position, so hidden keys at the end of a row change no bit.
  using Weigh = void (*)(float* dots, int64_t count, float scale, const float* mask,
                         Summaries summary);

  Weigh weigh = nullptr;          // ignores `mask`
  Weigh weigh_visible = nullptr;  // a key is hidden if its element of `mask` is 0
  Weigh weigh_biased = nullptr;   // `mask` is added to the scaled scores
  // Makes `rows` summaries those of no keys.
  void (*clear)(Summaries summaries, int64_t rows) = nullptr;
  // Extends `totals` by the keys of `parts`. A summary of no keys, on either side, leaves the other
  // as it is, but for the sign of a zero.
  void (*merge)(Summaries totals, Summaries parts, int64_t rows) = nullptr;
  // Divides the values by their weight, unless it is 0. Gives every zero, and every NaN, one sign.
  void (*normalize)(Summaries totals, int64_t rows) = nullptr;
};

const OnlineSoftmax& BestOnlineSoftmax();

}  // namespace halfpipe::simd
