#include "kernels/simd/matmul/strided_product.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "halfpipe/half.h"
#include "kernels/base/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/matmul/strided_product.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/matmul/registers-inl.h"
#include "kernels/simd/real-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

// Evenly spaced parts of a StridedProduct that each fit the registers: whole products, or
// consecutive rows of one.
struct Parts {
  int64_t index = 0;  // of the first one's product
  int64_t row = 0;    // at which the first one starts
  int64_t count = 0;
  int64_t rows = 0;
  int64_t a_stride = 0;
  int64_t b_stride = 0;
};

HWY_NOINLINE void CopyRows(const std::byte* from, int64_t from_pitch, int64_t rows, size_t bytes,
                           std::byte* to, int64_t pitch) {
  for (int64_t row = 0; row < rows; ++row)
    std::memcpy(to + row * pitch, from + row * from_pitch, bytes);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

// The sums of one part, which has kRows rows or one fewer. The last row is then computed twice.
template <int64_t kLanes, int kVectors, int kRows>
class Sums {
 public:
  HWY_INLINE Sums(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums_[row][v] = hn::Zero(D());
    }
  }

  HWY_INLINE void Load(const std::byte* first, int64_t pitch) {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const auto* from = reinterpret_cast<const float*>(first + RowOf(row) * pitch);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums_[row][v] = hn::LoadU(D(), from + ColumnOf(v));
    }
  }

  HWY_INLINE void Add(const float* a, int64_t a_pitch, int64_t a_step, const float* b,
                      int64_t b_step, int64_t depth, Prefetchers& ahead) {
    do {
      if (!ahead[0].done()) ahead[0].Tick();
      if (!ahead[1].done()) ahead[1].Tick();
      int64_t steps = std::min(depth, kStridedDepthPerTick);
      depth -= steps;
      do {
        Vector factors[kVectors];
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) factors[v] = hn::LoadU(D(), b + ColumnOf(v));
        HWY_UNROLL(8)
        for (int row = 0; row < kRows; ++row) {
          const Vector factor = hn::Set(D(), a[RowOf(row) * a_pitch]);
          HWY_UNROLL(4)
          for (int v = 0; v < kVectors; ++v)
            sums_[row][v] = hn::MulAdd(factor, factors[v], sums_[row][v]);
        }
        a += a_step;
        b += b_step;
      } while (--steps > 0);
    } while (depth > 0);
  }

  template <typename T>
  HWY_INLINE void Store(std::byte* c, int64_t pitch, const std::byte* end,
                        bool non_temporal) const {
    constexpr int64_t kVectorBytes = kLanes * sizeof(T);
    if (kVectors > 1 || end - c >= (rows_ - 1) * pitch + kVectorBytes)
      return StoreVectors<T>(c, pitch, non_temporal);
    HWY_ALIGN std::byte staged[kRows * kVectorBytes];
    StoreVectors<T>(staged, kVectorBytes, /*non_temporal=*/false);
    CopyRows(staged, kVectorBytes, rows_, columns_ * sizeof(T), c, pitch);
  }

 private:
  using D = hn::CappedTag<float, kLanes>;
  using Vector = hn::Vec<D>;

  HWY_INLINE int64_t RowOf(int row) const { return row == kRows - 1 ? rows_ - 1 : row; }
  HWY_INLINE int64_t ColumnOf(int v) const {
    return kVectors > 1 && v == kVectors - 1 ? columns_ - kLanes : v * kLanes;
  }

  template <typename T>
  HWY_INLINE void StoreVectors(std::byte* c, int64_t pitch, bool non_temporal) const {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row, c += pitch) {
      if (row == kRows - 1 && rows_ < kRows) break;
      auto* to = reinterpret_cast<T*>(c);
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; v += 2) {
        const int next = std::min(v + 1, kVectors - 1);
        if (std::is_same_v<T, BFloat16> && ColumnOf(next) == ColumnOf(v) + kLanes) {
          NarrowPair(D(), sums_[row][v], sums_[row][next], to + ColumnOf(v), non_temporal);
          continue;
        }
        Narrow(D(), sums_[row][v], to + ColumnOf(v), non_temporal);
        if (next > v) Narrow(D(), sums_[row][next], to + ColumnOf(next), non_temporal);
      }
    }
  }

  Vector sums_[kRows][kVectors];
  const int64_t rows_;
  const int64_t columns_;
};

// NOLINTEND(modernize-avoid-c-arrays)

template <int64_t kLanes, int kVectors, int kRows>
HWY_NOINLINE void MultiplyParts(const StridedProduct& product, const Parts& parts,
                                Prefetchers& ahead) {
  const int64_t rows = parts.rows;
  const int64_t columns = product.columns;
  const int64_t a_pitch = product.a.row_stride;
  const int64_t a_step = product.a.column_stride;
  const int64_t b_step = product.b.row_stride;
  const float* a = product.a.data + parts.index * product.a.batch_stride + parts.row * a_pitch;
  const float* b = product.b.data + parts.index * product.b.batch_stride;
  int64_t row = parts.index * product.rows + parts.row;
  for (const int64_t end = row + parts.count * rows; row < end; row += rows) {
    Sums<kLanes, kVectors, kRows> sums(rows, columns);
    if (product.sums != nullptr)
      sums.Load(product.sums + row * product.sums_pitch, product.sums_pitch);
    if (kVectors == 1 && a_pitch == 1) {
      // A constant pitch needs no index register, which halves the micro-operations on x86.
      sums.Add(a, 1, a_step, b, b_step, product.depth, ahead);
    } else {
      sums.Add(a, a_pitch, a_step, b, b_step, product.depth, ahead);
    }
    std::byte* c = product.c + row * product.c_pitch;
    if (product.c_type == DType::kF32) {
      sums.template Store<float>(c, product.c_pitch, product.c_end, product.non_temporal);
    } else if (product.c_type == DType::kF16) {
      sums.template Store<Half>(c, product.c_pitch, product.c_end, product.non_temporal);
    } else {
      HP_DCHECK(product.c_type == DType::kBf16);
      sums.template Store<BFloat16>(c, product.c_pitch, product.c_end, product.non_temporal);
    }
    a += parts.a_stride;
    b += parts.b_stride;
  }
}

template <int64_t kLanes, int kVectors, int kRows>
HWY_INLINE void MultiplyUpTo(const StridedProduct& product, const Parts& parts,
                             Prefetchers& ahead) {
  if constexpr (kRows > 2) {
    if (parts.rows <= kRows - 2)
      return MultiplyUpTo<kLanes, kVectors, kRows - 2>(product, parts, ahead);
  }
  MultiplyParts<kLanes, kVectors, kRows>(product, parts, ahead);
}

// Takes the fewest and shortest vectors that cover the columns.
template <int64_t kLanes, int kVectors>
HWY_INLINE void MultiplyColumns(const StridedProduct& product, Prefetchers& ahead) {
  if constexpr (kVectors > 1) {
    if (product.columns <= (kVectors - 1) * kLanes)
      return MultiplyColumns<kLanes, kVectors - 1>(product, ahead);
  } else if constexpr (kLanes > kStridedLeastLanes) {
    if (product.columns <= kLanes / 2) return MultiplyColumns<kLanes / 2, 1>(product, ahead);
  }
  constexpr int kRows = kVectors == kMaxVectors ? 6 : kStridedRowsPerTick;
  const auto multiply = [&](const Parts& parts) HWY_ATTR {
    if (parts.rows > 0) MultiplyUpTo<kLanes, kVectors, kRows>(product, parts, ahead);
  };
  const int64_t rows = product.rows;
  if (rows <= kRows)
    return multiply({0, 0, product.count, rows, product.a.batch_stride, product.b.batch_stride});
  for (int64_t index = 0; index < product.count; ++index) {
    multiply({index, 0, rows / kRows, kRows, kRows * product.a.row_stride});
    multiply({index, rows / kRows * kRows, 1, rows % kRows});
  }
}

void MultiplyAny(const StridedProduct& product, Prefetchers& ahead) {
  MultiplyColumns<kVectorLanes, kMaxVectors>(product, ahead);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(MultiplyAny);

void MultiplyStrided(const StridedProduct& product, Prefetchers& ahead) {
  HWY_DYNAMIC_DISPATCH(MultiplyAny)(product, ahead);
}

}  // namespace halfpipe::simd
#endif
