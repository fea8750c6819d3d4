// Sums, maxima and minima of rows of float lanes.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "halfpipe/half.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/families.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/reduce_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// Each reduction has Pair(), for two floats or vectors, and Row(), for a row of at least Lanes(d).
struct Sum {
  // As in NumPy, a sum starts from +0 and so is never -0.
  static constexpr float kIdentity = 0;

  template <typename T>
  static HWY_INLINE T Pair(T a, T b) {
    return a + b;
  }

  template <class D>
  static HWY_INLINE float Row(D d, const float* row, int64_t length) {
    constexpr int64_t kLanes = hn::MaxLanes(D());
    auto total = hn::Zero(d);
    int64_t i = 0;
    if (length >= 4 * kLanes) {
      // Four independent accumulators hide the latency of an addition.
      auto second = total;
      auto third = total;
      auto fourth = total;
      for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
        total += hn::LoadU(d, row + i);
        second += hn::LoadU(d, row + i + kLanes);
        third += hn::LoadU(d, row + i + 2 * kLanes);
        fourth += hn::LoadU(d, row + i + 3 * kLanes);
      }
      total = (total + second) + (third + fourth);
    }
    for (; i + kLanes <= length; i += kLanes) total += hn::LoadU(d, row + i);
    if (i < length) {
      const auto counted = hn::FirstN(d, kLanes - (length - i));
      total += hn::IfThenZeroElse(counted, hn::LoadU(d, row + length - kLanes));
    }
    return Fold(d, total);
  }

  // Adds the lanes in a fixed order. Highway's SumOfLanes does not specify its order.
  template <class D>
  static HWY_INLINE float Fold(D /*d*/, hn::Vec<D> lanes) {
    if constexpr (hn::MaxLanes(D()) == 1) {
      return hn::GetLane(lanes);
    } else {
#if HWY_TARGET != HWY_SCALAR
      const hn::Half<D> dh;
      return Fold(dh, hn::LowerHalf(dh, lanes) + hn::UpperHalf(dh, lanes));
#endif
    }
  }
};

template <bool kHighest>
struct Extreme {
  static constexpr float kIdentity = kHighest ? -HUGE_VALF : HUGE_VALF;

  static HWY_INLINE float Pair(float a, float b) {
    return kHighest ? bodies::Maximum(a, b) : bodies::Minimum(a, b);
  }
  static HWY_INLINE Real Pair(Real a, Real b) { return kHighest ? Maximum(a, b) : Minimum(a, b); }

  // Compares the bits as integers, which is faster than handling NaN at every step. The signed
  // maximum is the positive float furthest from zero, if there is one, and the unsigned maximum is
  // the negative one furthest from zero. A NaN is furthest of all, so it shows up in one of the
  // two. If all signs agree, the unsigned minimum is the float nearest to zero.
  template <class D>
  static HWY_INLINE float Row(D d, const float* row, int64_t length) {
    constexpr int64_t kLanes = hn::MaxLanes(D());
    const hn::RebindToSigned<D> di;
    const hn::RebindToUnsigned<D> du;
    auto negative = hn::BitCast(du, hn::LoadU(d, row + length - kLanes));
    auto nearest = negative;
    auto positive = hn::BitCast(di, negative);
    HWY_UNROLL(4)
    for (int64_t i = 0; i + kLanes < length; i += kLanes) {
      const auto bits = hn::BitCast(du, hn::LoadU(d, row + i));
      negative = hn::Max(negative, bits);
      nearest = hn::Min(nearest, bits);
      positive = hn::Max(positive, hn::BitCast(di, bits));
    }
    const auto nan =
        hn::Or(hn::IsNaN(hn::BitCast(d, positive)), hn::IsNaN(hn::BitCast(d, negative)));
    if (!hn::AllFalse(d, nan)) return NAN;
    if constexpr (kHighest) {
      const int32_t best = hn::GetLane(hn::MaxOfLanes(di, positive));
      if (best >= 0) return std::bit_cast<float>(best);
    } else {
      const uint32_t best = hn::GetLane(hn::MaxOfLanes(du, negative));
      if (best >= kSignBit) return std::bit_cast<float>(best);
    }
    return std::bit_cast<float>(hn::GetLane(hn::MinOfLanes(du, nearest)));
  }
};

// Rows too short to fill a vector are reduced several at a time, one row in each lane.
template <class Combine, int kLength>
void ReduceShortRows(float* out, const float* lanes, int64_t rows) {
  const FloatTag df;
  int64_t row = 0;
  for (; row + kVectorLanes <= rows; row += kVectorLanes) {
    const float* from = lanes + row * kLength;
    FloatVector columns[4];  // NOLINT(modernize-avoid-c-arrays): a template drops the alignment.
    if constexpr (kLength == 1) columns[0] = hn::LoadU(df, from);
    if constexpr (kLength == 2) hn::LoadInterleaved2(df, from, columns[0], columns[1]);
    if constexpr (kLength == 3) hn::LoadInterleaved3(df, from, columns[0], columns[1], columns[2]);
    if constexpr (kLength == 4) {
      hn::LoadInterleaved4(df, from, columns[0], columns[1], columns[2], columns[3]);
    }
    Real total = Combine::kIdentity;
    HWY_UNROLL(4)
    for (int i = 0; i < kLength; ++i) total = Combine::Pair(total, Real(columns[i]));
    hn::StoreU(total.lanes, df, out + row);
  }
  for (; row < rows; ++row) {
    float total = Combine::kIdentity;
    for (int i = 0; i < kLength; ++i) total = Combine::Pair(total, lanes[row * kLength + i]);
    out[row] = total;
  }
}

// Uses the widest vectors that a row fills.
template <class Combine, int64_t kLanes = kVectorLanes>
void ReduceLongRows(float* out, const float* lanes, int64_t rows, int64_t length) {
  if constexpr (kLanes > 4) {
    if (length < kLanes) return ReduceLongRows<Combine, kLanes / 2>(out, lanes, rows, length);
  }
  const hn::CappedTag<float, kLanes> d;
  for (int64_t row = 0; row < rows; ++row) out[row] = Combine::Row(d, lanes + row * length, length);
}

template <class Combine>
void ReduceRows(void* out, const void* lanes, int64_t rows, int64_t length) {
  auto* to = static_cast<float*>(out);
  const auto* from = static_cast<const float*>(lanes);
  if (length == 1) return ReduceShortRows<Combine, 1>(to, from, rows);
  if (length == 2) return ReduceShortRows<Combine, 2>(to, from, rows);
  if (length == 3) return ReduceShortRows<Combine, 3>(to, from, rows);
  static_assert(kLongestSerialRow == 4);
  if (length == 4) return ReduceShortRows<Combine, 4>(to, from, rows);
  ReduceLongRows<Combine>(to, from, rows, length);
}

int64_t LanesOfVector() { return kVectorLanes; }

ReduceKernel RowKernel(Op op) {
  if (op == Op::kAdd) return ReduceRows<Sum>;
  if (op == Op::kMaximum) return ReduceRows<Extreme<true>>;
  return op == Op::kMinimum ? ReduceRows<Extreme<false>> : nullptr;
}

int64_t SkipBelowIn(const float* lanes, int64_t count, float bound) {
  const FloatTag df;
  int64_t i = 0;
  while (i + kVectorLanes <= count &&
         hn::AllTrue(df, hn::Lt(hn::LoadU(df, lanes + i), hn::Set(df, bound)))) {
    i += kVectorLanes;
  }
  while (i < count && lanes[i] < bound) ++i;
  return i;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(RowKernel);
HWY_EXPORT(SkipBelowIn);
HWY_EXPORT(LanesOfVector);

int64_t ReductionLanes(int64_t length) {
  if (length <= kLongestSerialRow) return 1;
  return std::min(HWY_DYNAMIC_DISPATCH(LanesOfVector)(),
                  static_cast<int64_t>(std::bit_floor<uint64_t>(length)));
}

int64_t SkipBelow(const float* lanes, int64_t count, float bound) {
  return HWY_DYNAMIC_DISPATCH(SkipBelowIn)(lanes, count, bound);
}

ReduceKernel FindFloatReduceKernel(Op op) { return HWY_DYNAMIC_DISPATCH(RowKernel)(op); }

}  // namespace halfpipe::simd
#endif
