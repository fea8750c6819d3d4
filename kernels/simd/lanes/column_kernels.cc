// Sums, maxima and minima down the columns of a few rows. Each lane of the row-wise reduction is a
// whole vector here, so the bits are the same and nothing is shuffled.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include "halfpipe/half.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/ops/bodies.h"
#include "kernels/simd/lanes/lane_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/lanes/column_kernels.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

using Rows = std::span<const std::byte* const>;

// A reduction by `kOp` of elements of type T.
template <Op kOp, typename T>
struct Columns {
  static constexpr bool kIsInteger = std::is_same_v<T, int64_t>;
  using Lane = std::conditional_t<kIsInteger, int64_t, float>;
  using D = hn::ScalableTag<Lane>;
  using V = hn::Vec<D>;
  static constexpr int64_t kWidth = hn::MaxLanes(D());

  static HWY_INLINE V Load(const std::byte* row, int64_t column) {
    if constexpr (kIsInteger) {
      return hn::LoadU(D(), reinterpret_cast<const T*>(row) + column);
    } else {
      return Widen(D(), reinterpret_cast<const T*>(row) + column);
    }
  }

  static HWY_INLINE V Pair(V a, V b) {
    if constexpr (kOp == Op::kMaximum) return Maximum(a, b).lanes;
    if constexpr (kOp == Op::kMinimum) return Minimum(a, b).lanes;
    if constexpr (kOp == Op::kIntMaximum) return hn::Max(a, b);
    if constexpr (kOp == Op::kIntMinimum) return hn::Min(a, b);
    return hn::Add(a, b);
  }

  // One vector of columns, in the order of a row-wise reduction with `kLanes` lanes.
  template <int64_t kLanes>
  static HWY_INLINE V Reduce(Rows rows, int64_t column, PacedPrefetch& ahead) {
    const int64_t length = std::ssize(rows);
    V lanes[kLanes];  // NOLINT(modernize-avoid-c-arrays): a template drops the alignment.
    const auto at = [&](int64_t row) HWY_ATTR { return Load(rows[row], column); };
    ahead.Tick();
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = at(i);
    int64_t row = kLanes;
    if (kOp == Op::kAdd && kLanes == kVectorLanes && length >= 4 * kLanes &&
        length > kLongestSerialRow) {
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        lanes[i] =
            Pair(Pair(lanes[i], at(kLanes + i)), Pair(at(2 * kLanes + i), at(3 * kLanes + i)));
      }
      row = 4 * kLanes;
    }
    for (; row + kLanes <= length; row += kLanes) {
      ahead.Tick();
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) lanes[i] = Pair(lanes[i], at(row + i));
    }
    HWY_UNROLL(16)
    for (int64_t i = 1; i < kLanes; ++i) {
      if (length - i < row) break;
      lanes[kLanes - i] = Pair(lanes[kLanes - i], at(length - i));
    }
    const V total = Fold<kLanes, 1>(lanes);
    // Adding +0 last gives what starting from it would.
    if constexpr (kOp == Op::kAdd) return hn::Add(total, hn::Zero(D()));
    if constexpr (!kIsInteger) return hn::IfThenElse(hn::IsNaN(total), hn::Set(D(), NAN), total);
    return total;
  }

  // Combines every `kStep`-th of the lanes, as halving them over and over would.
  template <int64_t kLanes, int64_t kStep>
  static HWY_INLINE V Fold(const V* lanes) {
    if constexpr (kStep == kLanes) {
      return *lanes;
    } else {
      return Pair(Fold<kLanes, 2 * kStep>(lanes), Fold<kLanes, 2 * kStep>(lanes + kStep));
    }
  }

  // For at least a vector of columns. A partial last vector overlaps the one before it. Only the
  // order of a sum of floats matters, and the others need just a few lanes to hide their latency.
  template <int64_t kLanes = kOp == Op::kAdd ? kVectorLanes : 4>
  static void ReduceWide(Lane* out, Rows rows, int64_t width, CacheLines prefetch) {
    const int64_t length = std::ssize(rows);
    if constexpr (kLanes > 1) {
      if (length < std::max(kLanes, kLongestSerialRow + 1)) {
        return ReduceWide<(kLanes > 4 ? kLanes / 2 : 1)>(out, rows, width, prefetch);
      }
    }
    const int64_t ticks =
        length / kLanes - (kOp == Op::kAdd && kLanes > 1 && length >= 4 * kLanes ? 3 : 0);
    PacedPrefetch ahead(prefetch, DivideUp(width, kWidth) * ticks);
    for (int64_t next = 0; next < width; next += kWidth) {
      const int64_t column = std::min(next, width - kWidth);
      hn::StoreU(Reduce<kLanes>(rows, column, ahead), D(), out + column);
    }
  }

  static void Kernel(void* out, Rows rows, int64_t width, const Traffic& traffic) {
    constexpr size_t kMostRows = 8 * kVectorLanes;
    HP_DCHECK(rows.size() < kMostRows);
    if (width >= kWidth) return ReduceWide(static_cast<Lane*>(out), rows, width, traffic.prefetch);
    std::array<std::array<std::byte, kWidth * sizeof(T)>, kMostRows> padded;
    std::array<const std::byte*, kMostRows> addresses;
    for (size_t row = 0; row < rows.size(); ++row) {
      padded[row] = {};
      std::memcpy(padded[row].data(), rows[row], width * sizeof(T));
      addresses[row] = padded[row].data();
    }
    std::array<Lane, kWidth> results;
    ReduceWide(results.data(), std::span(addresses).first(rows.size()), kWidth, traffic.prefetch);
    std::copy_n(results.begin(), width, static_cast<Lane*>(out));
  }
};

template <typename T>
ColumnKernel FloatKernelOf(Op op) {
  if (op == Op::kAdd) return Columns<Op::kAdd, T>::Kernel;
  if (op == Op::kMaximum) return Columns<Op::kMaximum, T>::Kernel;
  return op == Op::kMinimum ? Columns<Op::kMinimum, T>::Kernel : nullptr;
}

ColumnKernel KernelOf(Op op, Form operand) {
  if (operand == Form::kF16) return FloatKernelOf<Half>(op);
  if (operand == Form::kBf16) return FloatKernelOf<BFloat16>(op);
  if (operand != Form::kLanes) return nullptr;
  if (op == Op::kIntAdd) return Columns<Op::kIntAdd, int64_t>::Kernel;
  if (op == Op::kIntMaximum) return Columns<Op::kIntMaximum, int64_t>::Kernel;
  if (op == Op::kIntMinimum) return Columns<Op::kIntMinimum, int64_t>::Kernel;
  return FloatKernelOf<float>(op);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(KernelOf);

ColumnKernel FindColumnKernel(Op op, Form operand) {
  return HWY_DYNAMIC_DISPATCH(KernelOf)(op, operand);
}

}  // namespace halfpipe::simd
#endif
