#include "kernels/simd/conv/widen_planes.h"

#include <cstdint>
#include <utility>

#include "halfpipe/half.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/conv/widen_planes.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR
template <int kStride, class D, typename T>
HWY_INLINE void CopyVector(D d, const T* from, float* to, int64_t column) {
  from += column * kStride;
  if constexpr (kStride == 1) {
    hn::StoreU(Widen(d, from), d, to + column);
  } else {
    // The second load starts one element early, so that it reads nothing past the last column.
    const auto upper = hn::DupOdd(Widen(d, from + hn::Lanes(d) - 1));
    hn::StoreU(hn::ConcatEven(d, upper, Widen(d, from)), d, to + column);
  }
}

// A partial last vector is moved back to overlap the one before it.
template <typename T, int kStride, int64_t kLanes = kVectorLanes>
bool CopyAlongRows(const PlaneCopy copy) {
  if (copy.columns < kLanes) {
    if constexpr (kLanes > 4) return CopyAlongRows<T, kStride, kLanes / 2>(copy);
    return false;
  }
  const hn::CappedTag<float, kLanes> d;
  const int64_t last = copy.columns - kLanes;
  for (int64_t plane = 0; plane < copy.planes; ++plane) {
    const T* from = reinterpret_cast<const T*>(copy.from.data) + plane * copy.plane_stride;
    float* to = copy.to + plane * copy.plane_pitch;
    for (int64_t row = 0; row < copy.rows; ++row) {
      CopyVector<kStride>(d, from, to, 0);
      if constexpr (kLanes == kVectorLanes) {
        for (int64_t i = kLanes; i < last; i += kLanes) CopyVector<kStride>(d, from, to, i);
      }
      CopyVector<kStride>(d, from, to, last);
      from += copy.from.row_stride;
      to += copy.row_pitch;
    }
  }
  return true;
}
#endif

// Returns false if the planes do not suit it.
bool TryAlongRows([[maybe_unused]] const PlaneCopy& copy) {
#if HWY_TARGET != HWY_SCALAR
  const int64_t stride = copy.from.column_stride;
  if (copy.from.interleaved == nullptr && (stride == 1 || stride == 2)) {
    return VisitFloatType(copy.from.dtype, [&]<typename T>(T) {
      return stride == 1 ? CopyAlongRows<T, 1>(copy) : CopyAlongRows<T, 2>(copy);
    });
  }
#endif
  return false;
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(TryAlongRows);

void WidenPlanes(PlaneCopy copy) {
  const Matrix& from = copy.from;
  if (copy.row_pitch == copy.columns && from.row_stride == copy.columns * from.column_stride) {
    copy.columns *= std::exchange(copy.rows, 1);
  }
  if (HWY_DYNAMIC_DISPATCH(TryAlongRows)(copy)) return;
  Prefetcher none;
  if (copy.planes > copy.rows || copy.plane_stride == 1) {
    for (int64_t row = 0; row < copy.rows; ++row) {
      WidenMatrix(from.From(row, 0).WithStrides(copy.plane_stride, from.column_stride), copy.planes,
                  copy.columns, copy.to + row * copy.row_pitch, copy.plane_pitch, none);
    }
    return;
  }
  for (int64_t plane = 0; plane < copy.planes; ++plane) {
    Matrix one = from;
    one.data += plane * copy.plane_stride * SizeOf(from.dtype);
    WidenMatrix(one, copy.rows, copy.columns, copy.to + plane * copy.plane_pitch, copy.row_pitch,
                none);
  }
}

}  // namespace halfpipe::simd
#endif
