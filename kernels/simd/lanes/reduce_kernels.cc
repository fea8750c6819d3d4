// Sums, maxima and minima of rows of floats.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "halfpipe/half.h"
#include "kernels/base/arithmetic.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/families.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/reduce_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"
#include "kernels/simd/loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// What happens to each element as it is loaded.
enum class Before : uint8_t { kNothing, kSquare, kAbs };

template <Before kBefore, class V>
HWY_INLINE V Changed(V x) {
  if constexpr (kBefore == Before::kSquare) return x * x;
  return kBefore == Before::kAbs ? hn::Abs(x) : x;
}
template <Before kBefore>
HWY_INLINE Real Taken(Real x) {
  return Changed<kBefore>(x.lanes);
}
template <Before kBefore, class D, typename T>
HWY_INLINE hn::Vec<D> Take(D d, const T* from) {
  return Changed<kBefore>(Widen(d, from));
}

// Each reduction has
//   Pair()    for two floats or vectors
//   Row()     which reduces a row of at least Lanes(d) elements to one vector of partial results
//   Join()    for two such vectors
//   Finish()  which turns what Join() gives into floats
//   Unified() which gives NaN the same bits whatever the order
struct Sum {
  // As in NumPy, a sum starts from +0 and so is never -0.
  static constexpr float kIdentity = 0;

  template <typename T>
  static HWY_INLINE T Pair(T a, T b) {
    return a + b;
  }

  template <Before kBefore, class D, typename T>
  static HWY_INLINE hn::Vec<D> Row(D d, const T* row, int64_t length, PacedPrefetch& ahead) {
    constexpr int64_t kLanes = hn::MaxLanes(D());
    auto total = hn::Zero(d);
    int64_t i = 0;
    if (length >= 4 * kLanes) {
      // Four independent accumulators hide the latency of an addition.
      auto second = total;
      auto third = total;
      auto fourth = total;
      for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
        ahead.Tick();
        total += Take<kBefore>(d, row + i);
        second += Take<kBefore>(d, row + i + kLanes);
        third += Take<kBefore>(d, row + i + 2 * kLanes);
        fourth += Take<kBefore>(d, row + i + 3 * kLanes);
      }
      total = (total + second) + (third + fourth);
    }
    for (; i + kLanes <= length; i += kLanes) total += Take<kBefore>(d, row + i);
    if (i < length) {
      const auto counted = hn::FirstN(d, kLanes - (length - i));
      total += hn::IfThenZeroElse(counted, Take<kBefore>(d, row + length - kLanes));
    }
    return total;
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> Join(D /*d*/, hn::Vec<D> a, hn::Vec<D> b) {
    return a + b;
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> Finish(D /*d*/, hn::Vec<D> total) {
    return total;
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> Unified(D /*d*/, hn::Vec<D> total) {
    return total;
  }
};

// The hardware's maximum is wrong for NaN and for zeros of both signs. Row() tracks those on the
// side, which is faster than handling them at every step. Its partial results are integers that
// order as the floats do, with NaN beyond all others.
template <bool kHighest>
struct Extreme {
  static constexpr float kIdentity = kHighest ? -HUGE_VALF : HUGE_VALF;
  static constexpr int32_t kNanKey = kHighest ? INT32_MAX : INT32_MIN;

  static HWY_INLINE float Pair(float a, float b) {
    return kHighest ? bodies::Maximum(a, b) : bodies::Minimum(a, b);
  }
  static HWY_INLINE Real Pair(Real a, Real b) { return kHighest ? Maximum(a, b) : Minimum(a, b); }

  template <Before kBefore, class D, typename T>
  static HWY_INLINE hn::Vec<D> Row(D d, const T* row, int64_t length, PacedPrefetch& ahead) {
    constexpr int64_t kLanes = hn::MaxLanes(D());
    auto best = Take<kBefore>(d, row + length - kLanes);
    auto signs = best;
    auto numbers = hn::Eq(best, best);
    int64_t i = 0;
    for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
      ahead.Tick();
      const auto a = Take<kBefore>(d, row + i);
      const auto b = Take<kBefore>(d, row + i + kLanes);
      const auto c = Take<kBefore>(d, row + i + 2 * kLanes);
      const auto e = Take<kBefore>(d, row + i + 3 * kLanes);
      best = Better(best, Better(Better(a, b), Better(c, e)));
      signs = Signs(Signs(Signs(Signs(signs, a), b), c), e);
      numbers = hn::And(numbers, hn::And(hn::And(hn::And(a == a, b == b), c == c), e == e));
    }
    for (; i + kLanes < length; i += kLanes) {
      const auto a = Take<kBefore>(d, row + i);
      best = Better(best, a);
      signs = Signs(signs, a);
      numbers = hn::And(numbers, a == a);
    }
    const hn::RebindToSigned<D> di;
    return hn::IfThenElse(numbers, Reordered(d, hn::CopySign(best, signs)),
                          hn::BitCast(d, hn::Set(di, kNanKey)));
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> Join(D d, hn::Vec<D> a, hn::Vec<D> b) {
    const hn::RebindToSigned<D> di;
    return hn::BitCast(d, Better(hn::BitCast(di, a), hn::BitCast(di, b)));
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> Finish(D d, hn::Vec<D> keys) {
    return Unified(d, Reordered(d, keys));
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> Unified(D d, hn::Vec<D> best) {
    return hn::IfThenElse(hn::IsNaN(best), hn::Set(d, NAN), best);
  }

 private:
  template <class V>
  static HWY_INLINE V Better(V a, V b) {
    return kHighest ? hn::Max(a, b) : hn::Min(a, b);
  }
  // A maximum is negative if all elements are, and a minimum if any is.
  template <class V>
  static HWY_INLINE V Signs(V a, V b) {
    return kHighest ? hn::And(a, b) : hn::Or(a, b);
  }
  // From floats to ordered integers, or back.
  template <class D>
  static HWY_INLINE hn::Vec<D> Reordered(D d, hn::Vec<D> v) {
    const hn::RebindToSigned<D> di;
    const auto flips = hn::And(hn::ShiftRight<31>(hn::BitCast(di, v)), hn::Set(di, INT32_MAX));
    return hn::Xor(v, hn::BitCast(d, flips));
  }
};

// Joins the upper half of the lanes to the lower until one is left. Highway's own reductions do not
// specify their order.
template <class Combine, class D>
HWY_INLINE float FoldLanes(D d, hn::Vec<D> lanes) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::GetLane(Combine::Finish(d, lanes));
  } else {
#if HWY_TARGET != HWY_SCALAR
    const hn::Half<D> dh;
    return FoldLanes<Combine>(
        dh, Combine::Join(dh, hn::LowerHalf(dh, lanes), hn::UpperHalf(dh, lanes)));
#endif
  }
}

// FoldLanes() of Lanes(d) vectors at once, which it overwrites. Each round packs the halved
// vectors in pairs, and lane i of the last one belongs to vector i.
template <class Combine, class D>
HWY_INLINE hn::Vec<D> FoldEach(D d, float* vectors) {
  constexpr int kLanes = hn::MaxLanes(D());
  const hn::RebindToSigned<D> di;
  HWY_UNROLL(4)
  for (int half = kLanes / 2; half > 0; half /= 2) {
    const auto is_upper = hn::RebindMask(d, hn::TestBit(hn::Iota(di, 0), hn::Set(di, half)));
    const auto opposite = hn::IndicesFromVec(d, hn::Xor(hn::Iota(di, 0), hn::Set(di, half)));
    for (int64_t i = 0; i < half; ++i) {
      const auto a = hn::Load(d, vectors + i * kLanes);
      const auto b = hn::Load(d, vectors + (i + half) * kLanes);
      const auto moved = hn::TableLookupLanes(hn::IfThenElse(is_upper, a, b), opposite);
      hn::Store(Combine::Join(d, hn::IfThenElse(is_upper, b, a), moved), d, vectors + i * kLanes);
    }
  }
  return Combine::Finish(d, hn::Load(d, vectors));
}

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
    hn::StoreU(Combine::Unified(df, total.lanes), df, out + row);
  }
  for (; row < rows; ++row) {
    float total = Combine::kIdentity;
    for (int i = 0; i < kLength; ++i) total = Combine::Pair(total, lanes[row * kLength + i]);
    const hn::CappedTag<float, 1> d1;
    out[row] = hn::GetLane(Combine::Unified(d1, hn::Set(d1, total)));
  }
}

// Uses the widest vectors that a row fills.
template <class Combine, Before kBefore, typename T, int64_t kLanes = kVectorLanes>
void ReduceLongRows(float* out, const T* from, int64_t rows, int64_t length, CacheLines prefetch) {
  if constexpr (kLanes > 4) {
    if (length < kLanes)
      return ReduceLongRows<Combine, kBefore, T, kLanes / 2>(out, from, rows, length, prefetch);
  }
  const hn::CappedTag<float, kLanes> d;
  PacedPrefetch ahead(prefetch, rows * (length / (4 * kLanes) + 1));
  HWY_ALIGN std::array<float, kLanes * kLanes> partials;
  for (int64_t first = 0; first < rows; first += kLanes) {
    const int64_t count = std::min(kLanes, rows - first);
    for (int64_t i = 0; i < count; ++i) {
      ahead.Tick();
      hn::Store(Combine::template Row<kBefore>(d, from + (first + i) * length, length, ahead), d,
                &partials[i * kLanes]);
    }
    if (count == kLanes) {
      hn::StoreU(FoldEach<Combine>(d, partials.data()), d, out + first);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      out[first + i] = FoldLanes<Combine>(d, hn::Load(d, &partials[i * kLanes]));
    }
  }
}

template <class Combine, Before kBefore, typename T>
void ReduceRows(void* out, const void* operand, int64_t rows, int64_t length,
                const Traffic& traffic) {
  auto* to = static_cast<float*>(out);
  const auto* from = static_cast<const T*>(operand);
  if (length > kLongestSerialRow) {
    return ReduceLongRows<Combine, kBefore>(to, from, rows, length, traffic.prefetch);
  }
  static_assert(kLongestSerialRow == 4);
  constexpr std::array kByLength = {ReduceShortRows<Combine, 1>, ReduceShortRows<Combine, 2>,
                                    ReduceShortRows<Combine, 3>, ReduceShortRows<Combine, 4>};
  constexpr int64_t kChunk = 128;
  PacedPrefetch ahead(traffic.prefetch, DivideUp(rows, kChunk));
  for (int64_t first = 0; first < rows; first += kChunk) {
    ahead.Tick();
    const int64_t count = std::min(kChunk, rows - first);
    if constexpr (std::is_same_v<T, float> && kBefore == Before::kNothing) {
      kByLength[length - 1](to + first, from + first * length, count);
    } else {
      HWY_ALIGN std::array<float, kChunk * kLongestSerialRow> widened;
      MapVectors<Taken<kBefore>>(widened.data(), count * length, {}, from + first * length);
      kByLength[length - 1](to + first, widened.data(), count);
    }
  }
}

int64_t LanesOfVector() { return kVectorLanes; }

template <typename T>
ReduceKernel RowKernelOf(Op op, std::optional<Op> before) {
  using enum Before;
  if (op == Op::kAdd && before == Op::kMultiply) return ReduceRows<Sum, kSquare, T>;
  if (op == Op::kMaximum && before == Op::kAbs) return ReduceRows<Extreme<true>, kAbs, T>;
  if (before) return nullptr;
  if (op == Op::kAdd) return ReduceRows<Sum, kNothing, T>;
  if (op == Op::kMaximum) return ReduceRows<Extreme<true>, kNothing, T>;
  return op == Op::kMinimum ? ReduceRows<Extreme<false>, kNothing, T> : nullptr;
}

ReduceKernel RowKernel(Op op, Form operand, std::optional<Op> before) {
  if (operand == Form::kF16) return RowKernelOf<Half>(op, before);
  if (operand == Form::kBf16) return RowKernelOf<BFloat16>(op, before);
  return operand == Form::kLanes ? RowKernelOf<float>(op, before) : nullptr;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(RowKernel);
HWY_EXPORT(LanesOfVector);

int64_t ReductionLanes(int64_t length) {
  if (length <= kLongestSerialRow) return 1;
  return std::min(HWY_DYNAMIC_DISPATCH(LanesOfVector)(),
                  static_cast<int64_t>(std::bit_floor<uint64_t>(length)));
}

ReduceKernel FindFloatReduceKernel(Op op, Form operand) {
  return HWY_DYNAMIC_DISPATCH(RowKernel)(op, operand, std::nullopt);
}

ReduceKernel FindReduceKernel(Op op, Form operand, Op before) {
  return HWY_DYNAMIC_DISPATCH(RowKernel)(op, operand, before);
}

}  // namespace halfpipe::simd
#endif
