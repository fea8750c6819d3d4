#include "kernels/simd/attention/online_softmax.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/attention/online_softmax.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"
#include "kernels/simd/real-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

static_assert(Summaries::kPadding % kVectorLanes == 0);

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();

HWY_INLINE Real LoadLanes(const float* from) { return hn::LoadU(FloatTag(), from); }
HWY_INLINE Real StoreLanes(Real value, float* to) {
  hn::StoreU(value.lanes, FloatTag(), to);
  return value;
}

struct Unmasked {
  static HWY_INLINE Real Apply(Real score, const float* /*mask*/, int64_t /*key*/) { return score; }
};
struct WhereVisible {
  static HWY_INLINE Real Apply(Real score, const float* mask, int64_t key) {
    return Where(LoadLanes(mask + key), score, kHiddenScore);
  }
};
struct Biased {
  static HWY_INLINE Real Apply(Real score, const float* mask, int64_t key) {
    return score + LoadLanes(mask + key);
  }
};

template <class Masking>
HWY_INLINE Real ScoreAt(const float* dots, float scale, const float* mask, int64_t key) {
  return Masking::Apply(LoadLanes(dots + key) * scale, mask, key);
}

// The maxima pass over a NaN score, which reaches the result through its weight instead.
template <class Masking>
void Weigh(float* dots, int64_t count, float scale, const float* mask, Summaries summary) {
  const FloatTag d;
  // Two chains of maxima, since one would be bound by latency.
  Real even = -kLargestFloat;
  Real odd = -kLargestFloat;
  int64_t key = 0;
  for (; key + 2 * kVectorLanes <= count; key += 2 * kVectorLanes) {
    const int64_t next = key + kVectorLanes;
    even = Max(StoreLanes(ScoreAt<Masking>(dots, scale, mask, key), dots + key), even);
    odd = Max(StoreLanes(ScoreAt<Masking>(dots, scale, mask, next), dots + next), odd);
  }
  for (; key < count; key += kVectorLanes) {
    const Test is_key = hn::FirstN(d, std::min(count - key, kVectorLanes));
    const Real score = Select(is_key, ScoreAt<Masking>(dots, scale, mask, key), kHiddenScore);
    even = Max(StoreLanes(score, dots + key), even);
  }
  const Real highest = hn::MaxOfLanes(d, Max(even, odd).lanes);

  Real weight = 0.0F;
  HWY_UNROLL(2)
  for (key = 0; key < count; key += kVectorLanes) {
    weight = weight + StoreLanes(Exp(LoadLanes(dots + key) - highest), dots + key);
  }
  summary.highest() = hn::GetLane(highest.lanes);
  summary.weight() = hn::GetLane(hn::SumOfLanes(d, weight.lanes));
}

void Clear(Summaries summaries, int64_t rows) {
  std::fill_n(summaries.data, rows * summaries.pitch(), 0.0F);
  for (int64_t row = 0; row < rows; ++row) summaries.From(row).highest() = -kLargestFloat;
}

void Merge(Summaries totals, Summaries parts, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const Summaries total = totals.From(row);
    const Summaries part = parts.From(row);
    const Real before = total.highest();
    const Real added = part.highest();
    // The side with the lower scores shrinks, and the other keeps its weights.
    const Real shrink = Exp(-Abs(before - added));
    const Real of_total = Select(before < added, shrink, 1.0F);
    const Real of_part = Select(before < added, 1.0F, shrink);
    total.highest() = hn::GetLane(Max(before, added).lanes);
    total.weight() = hn::GetLane(MulAdd(part.weight(), of_part, of_total * total.weight()).lanes);
    for (int64_t i = 0; i < totals.width; i += kVectorLanes) {
      float* values = total.values() + i;
      StoreLanes(MulAdd(LoadLanes(part.values() + i), of_part, of_total * LoadLanes(values)),
                 values);
    }
  }
}

void Normalize(Summaries totals, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const Summaries total = totals.From(row);
    const Real weight = total.weight() == 0 ? 1.0F : total.weight();
    for (int64_t i = 0; i < totals.width; i += kVectorLanes) {
      const Real mean = LoadLanes(total.values() + i) / weight + 0.0F;
      StoreLanes(Select(mean <= FromBits(kInfinityBits), mean, FromBits(kNanBits)),
                 total.values() + i);
    }
  }
}

const OnlineSoftmax* Loops() {
  static constexpr OnlineSoftmax kLoops = {.weigh = Weigh<Unmasked>,
                                           .weigh_visible = Weigh<WhereVisible>,
                                           .weigh_biased = Weigh<Biased>,
                                           .clear = Clear,
                                           .merge = Merge,
                                           .normalize = Normalize};
  return &kLoops;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(Loops);

const OnlineSoftmax& BestOnlineSoftmax() { return *HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace halfpipe::simd
#endif
