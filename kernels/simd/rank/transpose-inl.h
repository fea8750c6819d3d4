// Moves a few columns of some rows into vectors, with one row in each lane, and back. Gathers and
// scatters would take several times as long.
#if defined(HALFPIPE_SIMD_RANK_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_RANK_TRANSPOSE_INL_H_
#undef HALFPIPE_SIMD_RANK_TRANSPOSE_INL_H_
#else
#define HALFPIPE_SIMD_RANK_TRANSPOSE_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// For elements of 4 or 8 bytes, in vectors that hold at least a subvector.
template <typename T>
class Transposer {
 public:
  // Shuffles are cheapest within a subvector of 16 bytes, so that many columns move at once.
  static constexpr int64_t kSubvector = 16 / sizeof(T);

  // `rows` points into the first row. `columns` is kSubvector aligned vectors.
  static HWY_INLINE void FromRows(const T* rows, int64_t pitch, T* columns) {
    Vectors v;
    HWY_UNROLL(4)
    for (int i = 0; i < kSubvector; ++i) v[i] = Gather(D(), rows + i * pitch, kSubvector * pitch);
    TransposeSubvectors(v);
    HWY_UNROLL(4)
    for (int i = 0; i < kSubvector; ++i) hn::Store(v[i], D(), columns + i * hn::MaxLanes(D()));
  }

  static HWY_INLINE void ToRows(const T* columns, T* rows, int64_t pitch) {
    Vectors v;
    HWY_UNROLL(4)
    for (int i = 0; i < kSubvector; ++i) v[i] = hn::Load(D(), columns + i * hn::MaxLanes(D()));
    TransposeSubvectors(v);
    HWY_UNROLL(4)
    for (int i = 0; i < kSubvector; ++i) Scatter(v[i], D(), rows + i * pitch, kSubvector * pitch);
  }

 private:
  using D = hn::ScalableTag<T>;
  using Vectors = hn::Vec<D>[kSubvector];  // NOLINT(modernize-avoid-c-arrays)

  // These two move the subvectors of one vector, which are `stride` apart in memory.
  template <class Part>
  static HWY_INLINE hn::Vec<Part> Gather(Part d, const T* from, int64_t stride) {
    if constexpr (hn::MaxLanes(Part()) <= kSubvector) {
      return hn::LoadU(d, from);
    } else {
      constexpr int64_t kHalf = hn::MaxLanes(Part()) / kSubvector / 2;
      return Combine(d, Gather(hn::Half<Part>(), from + kHalf * stride, stride),
                     Gather(hn::Half<Part>(), from, stride));
    }
  }

  template <class Part>
  static HWY_INLINE void Scatter(hn::Vec<Part> v, Part d, T* to, int64_t stride) {
    if constexpr (hn::MaxLanes(Part()) <= kSubvector) {
      hn::StoreU(v, d, to);
    } else {
      constexpr int64_t kHalf = hn::MaxLanes(Part()) / kSubvector / 2;
      const hn::Half<Part> half;
      Scatter(LowerHalf(half, v), half, to, stride);
      Scatter(UpperHalf(half, v), half, to + kHalf * stride, stride);
    }
  }

  template <int kDistance = kSubvector / 2>
  static HWY_INLINE void TransposeSubvectors(Vectors& v) {
    HWY_UNROLL(4)
    for (int i = 0; i < kSubvector; ++i) {
      if ((i & kDistance) != 0) continue;
      const auto lower = InterleaveLower(D(), v[i], v[i + kDistance]);
      v[i + kDistance] = InterleaveUpper(D(), v[i], v[i + kDistance]);
      v[i] = lower;
    }
    if constexpr (kDistance > 1) TransposeSubvectors<kDistance / 2>(v);
  }
};

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
