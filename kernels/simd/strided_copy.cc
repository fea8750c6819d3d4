#include "kernels/simd/strided_copy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/tensor/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/strided_copy.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/column_block-inl.h"
#include "kernels/simd/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

bool IsAligned(const std::byte* to, int64_t pitch, int64_t bytes, int64_t unit) {
  return (reinterpret_cast<intptr_t>(to) | pitch | bytes) % unit == 0;
}

// Moves each run in pieces of the largest size that fits, of which the last may overlap the one
// before it. For short runs that is several times faster than calling memcpy. Non-temporal pieces
// must be aligned instead.
template <bool kNonTemporal, int64_t kPiece = hn::MaxLanes(hn::ScalableTag<uint8_t>()),
          typename Source>
void MoveRuns(Source source, int64_t rows, int64_t bytes, std::byte* to, int64_t pitch,
              CacheLines prefetch) {
  if constexpr (kPiece > (kNonTemporal ? kLeastStreamedBytes : 1)) {
    if (kNonTemporal ? !IsAligned(to, pitch, bytes, kPiece) : bytes < kPiece) {
      return MoveRuns<kNonTemporal, kPiece / 2>(source, rows, bytes, to, pitch, prefetch);
    }
  }
  const hn::CappedTag<uint8_t, kPiece> d;
  const int64_t last = bytes - kPiece;
  PacedPrefetch ahead(prefetch, rows * DivideUp(bytes, kPiece));
  for (int64_t row = 0; row < rows; ++row) {
    const auto* from = reinterpret_cast<const uint8_t*>(source(row));
    auto* target = reinterpret_cast<uint8_t*>(to + row * pitch);
    for (int64_t i = 0; i < last; i += kPiece) {
      ahead.Tick();
      Put(hn::LoadU(d, from + i), d, target + i, kNonTemporal);
    }
    ahead.Tick();
    Put(hn::LoadU(d, from + last), d, target + last, kNonTemporal);
  }
}

// A CopyPatch() with elements of type T.
template <typename T>
class Copy {
 public:
  Copy(Patch from, Patch to, int64_t rows, int64_t columns)
      : from_(from), to_(to), rows_(rows), columns_(columns) {}

  void Run() {
    if (columns_ == 1 || (to_.column_stride != 1 && to_.row_stride == 1)) Transpose();
    if (to_.column_stride != 1 || columns_ == 1) return ByElements();
    const int64_t stride = from_.column_stride;
    if (stride == 1) return IsDense(to_) && from_.row_stride == 0 ? RepeatRow() : ByRuns();
    if (stride == 0) return Splat();
    if (IsDense(to_) && from_.row_stride == 1 && columns_ <= 4) return Interleave();
    if (columns_ > kLanes && (stride == -1 || (stride > 1 && stride <= 4))) return Pick();
    if (kSize == 1 && from_.row_stride == 1) return BySquares();
    ByElements();
  }

 private:
  using D = hn::ScalableTag<T>;
  static constexpr int64_t kLanes = hn::MaxLanes(D());
  static constexpr int64_t kSize = sizeof(T);

  static T* At(const Patch& patch, int64_t row, int64_t column = 0) {
    return reinterpret_cast<T*>(patch.data) + row * patch.row_stride + column * patch.column_stride;
  }
  bool IsDense(const Patch& patch) const { return patch.row_stride == columns_; }

  void Transpose() {
    std::swap(rows_, columns_);
    std::swap(from_.row_stride, from_.column_stride);
    std::swap(to_.row_stride, to_.column_stride);
  }
  void SkipRows(int64_t rows) {
    from_.data += rows * from_.row_stride * kSize;
    to_.data += rows * to_.row_stride * kSize;
    rows_ -= rows;
  }

  void ByRuns() const {
    if (rows_ == 1 || (IsDense(from_) && IsDense(to_))) {
      std::memcpy(to_.data, from_.data, rows_ * columns_ * kSize);
      return;
    }
    const auto source = [from = from_](int64_t row) { return At(from, row); };
    MoveRuns<false>(source, rows_, columns_ * kSize, to_.data, to_.row_stride * kSize, {});
  }

  // Doubles what has been written so far.
  void RepeatRow() const {
    const int64_t bytes = rows_ * columns_ * kSize;
    std::memcpy(to_.data, from_.data, columns_ * kSize);
    for (int64_t done = columns_ * kSize; done < bytes; done *= 2) {
      std::memcpy(to_.data + done, to_.data, std::min(done, bytes - done));
    }
  }

  // Fills each row with one element. A permutation fills several short rows at once, and its spare
  // lanes are overwritten by the next.
  void Splat() {
    if constexpr (kSize >= 4 && kLanes > 1) {
      if (2 * columns_ <= kLanes && IsDense(to_) && from_.row_stride == 1) {
        HWY_ALIGN std::array<hwy::MakeSigned<T>, kLanes> sources;
        for (int i = 0; i < kLanes; ++i) sources[i] = i / static_cast<int>(columns_);
        const auto spread = hn::SetTableIndices(D(), sources.data());
        const T* from = At(from_, 0);
        T* to = At(to_, 0);
        int64_t row = 0;
        for (const int64_t step = kLanes / columns_; row + kLanes <= rows_; row += step) {
          hn::StoreU(hn::TableLookupLanes(hn::LoadU(D(), from + row), spread), D(),
                     to + row * columns_);
        }
        SkipRows(row);
      }
    }
    Fill();
  }

  template <int64_t kStep = kLanes>
  void Fill() const {
    if constexpr (kStep > 1) {
      if (columns_ < kStep) return Fill<kStep / 2>();
    }
    const hn::CappedTag<T, kStep> d;
    const Copy copy = *this;  // which the stores cannot alias
    for (int64_t row = 0; row < copy.rows_; ++row) {
      T element;
      std::memcpy(&element, At(copy.from_, row), kSize);
      T* to = At(copy.to_, row);
      for (int64_t i = 0; i < copy.columns_ - kStep; i += kStep)
        hn::StoreU(hn::Set(d, element), d, to + i);
      hn::StoreU(hn::Set(d, element), d, to + copy.columns_ - kStep);
    }
  }

  // Two to four contiguous columns become dense rows.
  void Interleave() {
    const T* from = At(from_, 0);
    const int64_t stride = from_.column_stride;
    const int64_t whole = rows_ - rows_ % kLanes;
    for (int64_t row = 0; row < whole; row += kLanes) {
      const auto a = hn::LoadU(D(), from + row);
      const auto b = hn::LoadU(D(), from + stride + row);
      if (columns_ == 2) {
        hn::StoreInterleaved2(a, b, D(), At(to_, row));
        continue;
      }
      const auto c = hn::LoadU(D(), from + 2 * stride + row);
      if (columns_ == 3) {
        hn::StoreInterleaved3(a, b, c, D(), At(to_, row));
      } else {
        hn::StoreInterleaved4(a, b, c, hn::LoadU(D(), from + 3 * stride + row), D(), At(to_, row));
      }
    }
    SkipRows(whole);
    ByElements();
  }

  static HWY_INLINE hn::Vec<D> Reversed(hn::Vec<D> v) {
    if constexpr (kLanes == 1) {
      return v;
    } else if constexpr (kSize > 1) {
      return hn::Reverse(D(), v);
    } else {
      // Highway cannot reverse bytes, but it can pairs of them.
      const hn::Repartition<uint16_t, D> d16;
      const auto pairs = hn::Reverse(d16, hn::BitCast(d16, v));
      return hn::BitCast(D(), hn::Or(hn::ShiftLeft<8>(pairs), hn::ShiftRight<8>(pairs)));
    }
  }

  // A vector of elements that are -1, 2, 3 or 4 apart. It reads up to the next such element.
  static HWY_INLINE hn::Vec<D> LoadStrided(const T* from, int64_t stride) {
    if (stride == -1) return Reversed(hn::LoadU(D(), from - (kLanes - 1)));
    auto picked = hn::Zero(D());
    auto unused = picked;
    if (stride == 2) hn::LoadInterleaved2(D(), from, picked, unused);
    if (stride == 3) hn::LoadInterleaved3(D(), from, picked, unused, unused);
    if (stride == 4) hn::LoadInterleaved4(D(), from, picked, unused, unused, unused);
    return picked;
  }

  void Pick() {
    const Copy copy = *this;
    const int64_t stride = from_.column_stride;
    // The last element is copied alone, so that no load goes past it.
    const int64_t last = columns_ - 1 - kLanes;
    for (int64_t row = 0; row < copy.rows_; ++row) {
      const T* from = At(copy.from_, row);
      T* to = At(copy.to_, row);
      for (int64_t next = 0; next < last + kLanes; next += kLanes) {
        const int64_t i = std::min(next, last);
        hn::StoreU(LoadStrided(from + i * stride, stride), D(), to + i);
      }
      std::memcpy(to + last + kLanes, from + (last + kLanes) * stride, kSize);
    }
  }

  // Transposes bytes in registers. A partial last square overlaps the one before it.
  void BySquares() {
#if HWY_TARGET != HWY_SCALAR
    constexpr int64_t kSide = kSubvector<T>;
    if (std::min(rows_, columns_) < kSide) return ByElements();
    const hn::CappedTag<T, kSide> d;
    const Copy copy = *this;
    for (int64_t next_column = 0; next_column < copy.columns_; next_column += kSide) {
      const int64_t column = std::min(next_column, copy.columns_ - kSide);
      for (int64_t next_row = 0; next_row < copy.rows_; next_row += kSide) {
        const int64_t row = std::min(next_row, copy.rows_ - kSide);
        hn::Vec<decltype(d)> square[kSide];  // NOLINT(modernize-avoid-c-arrays): keeps alignment.
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i)
          square[i] = hn::LoadU(d, At(copy.from_, row, column + i));
        TransposeSubvectors<decltype(d), kSide>(d, square);
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kSide; ++i) hn::StoreU(square[i], d, At(copy.to_, row + i, column));
      }
    }
#else
    ByElements();
#endif
  }

  void ByElements() {
    constexpr int64_t kFew = 8;
    if (columns_ < kFew && rows_ > columns_) Transpose();
    // A transposing copy goes 8 columns at a time, whose cache lines fit L1 even if they all map to
    // one set.
    const auto crosses = [](const Patch& patch) {
      return std::abs(patch.column_stride) >
             std::max(std::abs(patch.row_stride), kCacheLineBytes / kSize);
    };
    const int64_t width = rows_ > 1 && (crosses(from_) || crosses(to_)) ? kFew : columns_;
    const Copy copy = *this;
    for (int64_t first = 0; first < copy.columns_; first += width) {
      const int64_t end = std::min(first + width, copy.columns_);
      for (int64_t row = 0; row < copy.rows_; ++row) {
        HWY_UNROLL(4)
        for (int64_t column = first; column < end; ++column) {
          std::memcpy(At(copy.to_, row, column), At(copy.from_, row, column), kSize);
        }
      }
    }
  }

  Patch from_;
  Patch to_;
  int64_t rows_;
  int64_t columns_;
};

void CopyAnyPatch(Patch from, Patch to, int64_t rows, int64_t columns, int64_t element_bytes) {
  if (element_bytes == 1) return Copy<uint8_t>(from, to, rows, columns).Run();
  if (element_bytes == 2) return Copy<uint16_t>(from, to, rows, columns).Run();
  if (element_bytes == 4) return Copy<uint32_t>(from, to, rows, columns).Run();
  HP_DCHECK(element_bytes == 8);
  Copy<uint64_t>(from, to, rows, columns).Run();
}

void CopyListedRuns(std::span<const std::byte* const> runs, int64_t bytes, std::byte* to,
                    int64_t pitch, const Traffic& traffic) {
  const auto source = [runs](int64_t row) { return runs[row]; };
  if (traffic.non_temporal && IsAligned(to, pitch, bytes, kLeastStreamedBytes)) {
    return MoveRuns<true>(source, std::ssize(runs), bytes, to, pitch, traffic.prefetch);
  }
  MoveRuns<false>(source, std::ssize(runs), bytes, to, pitch, traffic.prefetch);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(CopyAnyPatch);
HWY_EXPORT(CopyListedRuns);

void CopyPatch(Patch from, Patch to, int64_t rows, int64_t columns, int64_t element_bytes) {
  HWY_DYNAMIC_DISPATCH(CopyAnyPatch)(from, to, rows, columns, element_bytes);
}

void CopyRuns(std::span<const std::byte* const> runs, int64_t bytes, std::byte* to, int64_t pitch,
              const Traffic& traffic) {
  HWY_DYNAMIC_DISPATCH(CopyListedRuns)(runs, bytes, to, pitch, traffic);
}

}  // namespace halfpipe::simd
#endif
