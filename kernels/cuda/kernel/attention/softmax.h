// The online softmax of flash attention: in one warp's registers, and then across warps and blocks.
#pragma once

#include "kernels/cuda/kernel/attention/tiles.h"

namespace halfpipe::kernel::flash {

HP_DEVICE float Hidden() { return bodies::FromBits(0xff800000U); }  // -infinity
inline constexpr float kLowest = -3.40282347e38F;

HP_DEVICE float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

template <typename Type>
HP_DEVICE unsigned NarrowPair(float low, float high) {
  unsigned pair;
  if constexpr (kIsBf16<Type>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A warp's f32 matrix, as the sums of MultiplyAdd(). A lane has a part of every eighth row.
template <int kRows, int kColumns>
struct WarpMatrix {
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;

  static HP_DEVICE int RowOf(int i) { return i * 8 + Lane() / 4; }
  static HP_DEVICE int ColumnOf(int j) { return j / 2 * 8 + j % 2 + Lane() % 4 * 2; }
  // The element at RowOf(i) and ColumnOf(j).
  HP_DEVICE float& operator()(int i, int j) { return tiles[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  float tiles[kRows / 16][kColumns / 8][4] = {};
};

// One query's softmax over some keys, for one group of the values' features. The weights in `total`
// and `sums` are relative to that of a score of `reference`.
struct Summary {
  struct alignas(16) Sums {
    float lane[kGroup];
  };
  struct alignas(8) Weights {
    float reference;
    float total;
  };

  // A query that saw no key gets zeros.
  HP_DEVICE Lanes<float, kGroup> Normalized() const {
    const float inverse = 1 / weights.total;
    Lanes<float, kGroup> result;
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i)
      result.lane[i] = weights.total == 0 ? 0 : sums.lane[i] * inverse;
    return result;
  }

  Sums sums;
  Weights weights;
};

// Combines load(0) to load(count - 1) in order, with `kAtOnce` loads in flight.
template <int kAtOnce, typename Loader>
HP_DEVICE Summary Merge(int count, float exponent_scale, const Loader& load) {
  Summary all = {{}, {kLowest, 0}};
  HP_NO_UNROLL
  for (int first = 0; first < count; first += kAtOnce) {
    Summary parts[kAtOnce + 1] = {all};
    all = {{}, {all.weights.reference, 0}};
    HP_UNROLL
    for (int i = 1; i <= kAtOnce; ++i) {
      parts[i] = load(min(first + i, count) - 1);
      all.weights.reference = fmaxf(all.weights.reference, parts[i].weights.reference);
    }
    HP_UNROLL
    for (int i = 0; i <= kAtOnce; ++i) {
      if (first + i > count) continue;
      const Summary& part = parts[i];
      const float factor = Exp2((part.weights.reference - all.weights.reference) * exponent_scale);
      all.weights.total = fmaf(part.weights.total, factor, all.weights.total);
      HP_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        all.sums.lane[j] = fmaf(part.sums.lane[j], factor, all.sums.lane[j]);
      }
    }
  }
  return all;
}

// A warp's `kRows` queries, which take `kKeys` keys at a time.
//
// A row's weights are relative to a reference score. That is the row's highest score when it is
// set, but it moves only once a score has passed it by a margin. So most blocks of keys need no
// shuffles and no rescaling of the sums.
template <typename Type, int kRows, int kKeys, int kWidth>
class WarpSoftmax {
 public:
  using Scores = WarpMatrix<kRows, kKeys>;
  static constexpr int kSummaryBytes = (kWidth + kSummaryTail) * sizeof(float);

  HP_DEVICE explicit WarpSoftmax(float exponent_scale) : exponent_scale_(exponent_scale) {
    HP_UNROLL
    for (float& reference : reference_) reference = kLowest;
  }

  // Whether Accumulate() may take these scores as they are. All lanes get the same answer.
  HP_DEVICE bool KeepsReference(Scores& scores) {
    // Weights up to 2^8 are far from f16's limit.
    constexpr float kMargin = 8;
    // The rounding of a larger offset would show in the weights.
    constexpr float kLargestOffset = 256;
    bool keeps = true;
    HP_UNROLL
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      offset_[i] = reference_[i] * exponent_scale_;
      keeps &= fabsf(offset_[i]) <= kLargestOffset;
      keeps &= fmaf(HighestInLane(scores, i), exponent_scale_, -offset_[i]) <= kMargin;
    }
    return __all_sync(0xffffffffU, keeps);
  }

  // Raises the references to the highest scores, and subtracts them from the scores. That is exact
  // for the scores that matter, however large they are.
  HP_DEVICE void MoveReference(Scores& scores) {
    HP_UNROLL
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      float highest = fmaxf(HighestInLane(scores, i), reference_[i]);
      highest = fmaxf(highest, Exchange(highest, 1));
      highest = fmaxf(highest, Exchange(highest, 2));
      const float factor = Exp2((reference_[i] - highest) * exponent_scale_);
      reference_[i] = highest;
      offset_[i] = 0;
      totals_(i, 0) *= factor;
      HP_UNROLL
      for (int j = 0; j < Sums::kLaneColumns; ++j) sums_(i, j) *= factor;
      HP_UNROLL
      for (int j = 0; j < Scores::kLaneColumns; ++j) scores(i, j) -= highest;
    }
  }

  // Adds the weighted values. `lane` addresses row Lane() % 16 and chunk Lane() / 16 of them.
  template <typename ValueTile>
  HP_DEVICE void Accumulate(Scores& scores, SharedAddress lane) {
    constexpr unsigned kOnes = kIsBf16<Type> ? 0x3f803f80 : 0x3c003c00;
    HP_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      unsigned weights[kRows / 16][4];
      HP_UNROLL
      for (int m = 0; m < kRows / 16; ++m) {
        HP_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          const int i = 2 * m + pair % 2;
          const int j = key / 4 + pair / 2 * 2;
          weights[m][pair] = NarrowPair<Type>(Weight(scores, i, j), Weight(scores, i, j + 1));
        }
        // Totalling the weights as they were rounded cancels most of that error.
        MultiplyAdd<Type>(totals_.tiles[m][0], weights[m], kOnes, kOnes);
      }
      HP_UNROLL
      for (int feature = 0; feature < kWidth; feature += 16) {
        unsigned values[4];
        ValueTile::template Load<true>(values, lane, key, feature);
        HP_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          MultiplyAdd<Type>(sums_.tiles[m][feature / 8], weights[m], values[0], values[1]);
          MultiplyAdd<Type>(sums_.tiles[m][feature / 8 + 1], weights[m], values[2], values[3]);
        }
      }
    }
  }

  // Writes each row's summary.
  HP_DEVICE void Store(SharedAddress summaries) {
    struct alignas(8) Pair {
      float first, second;
    };
    HP_UNROLL
    for (int i = 0; i < Sums::kLaneRows; ++i) {
      const SharedAddress row = summaries + Sums::RowOf(i) * kSummaryBytes;
      HP_UNROLL
      for (int j = 0; j < Sums::kLaneColumns; j += 2) {
        Shared<Pair>(row + Sums::ColumnOf(j) * sizeof(float)) = {sums_(i, j), sums_(i, j + 1)};
      }
      if (Lane() % 4 != 0) continue;
      Shared<Summary::Weights>(row + kWidth * sizeof(float)) = {reference_[i], totals_(i, 0)};
    }
  }

 private:
  using Sums = WarpMatrix<kRows, kWidth>;

  // Passes over NaN, which reaches the result through its weight.
  static HP_DEVICE float HighestInLane(Scores& scores, int i) {
    float highest = scores(i, 0);
    HP_UNROLL
    for (int j = 1; j < Scores::kLaneColumns; ++j) highest = fmaxf(highest, scores(i, j));
    return highest;
  }

  HP_DEVICE float Weight(Scores& scores, int i, int j) const {
    return Exp2(fmaf(scores(i, j), exponent_scale_, -offset_[i]));
  }

  const float exponent_scale_;
  float reference_[Scores::kLaneRows];
  float offset_[Scores::kLaneRows];  // of the exponents in the current block
  WarpMatrix<kRows, 8> totals_;      // a lane uses its first column
  Sums sums_;
};

}  // namespace halfpipe::kernel::flash
