#include "kernels/cpu/matmul/strategies/matrices.h"

#include <algorithm>
#include <bit>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {
namespace {

// No vector is longer.
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);

// Whether they are one run of memory, with few gaps. However short their rows are, they can then be
// widened as a single row, and keep their strides.
bool IsRun(const Matrices& matrices) {
  const auto& [first, count, stride, rows, columns] = matrices;
  return first.interleaved == nullptr && matrices.span() <= count * rows * columns * 3 / 2;
}

simd::FloatMatrices InPlace(const Matrices& matrices) {
  return {reinterpret_cast<const float*>(matrices.first.data), matrices.stride,
          matrices.first.row_stride, matrices.first.column_stride};
}

simd::FloatMatrices WidenedRun(const Matrices& matrices, float* room) {
  simd::Prefetcher none;
  simd::WidenMatrix(matrices.first.WithStrides(0, 1), 1, matrices.span(), room, 0, none);
  return {room, matrices.stride, matrices.first.row_stride, matrices.first.column_stride};
}

}  // namespace

int64_t LanesFor(int64_t columns) {
  const auto covering = static_cast<int64_t>(std::bit_ceil<uint64_t>(columns));
  return std::min(std::max(covering, simd::kStridedLeastLanes), simd::BestMicrokernels().lanes);
}

int64_t Matrices::RoomFor(int64_t elements) {
  return RoundUp(2 * elements, kLineFloats) + kLineFloats;
}

int64_t Matrices::span() const {
  if (first.row_stride < 0 || first.column_stride < 0 || (count > 1 && stride < 0))
    return kMaxElements;
  return (count - 1) * stride + (rows - 1) * first.row_stride +
         (columns - 1) * first.column_stride + 1;
}

simd::FloatMatrices Matrices::AsFloats(float* room) const {
  const bool is_run = IsRun(*this);
  if (IsPlainFloat(first) && (is_run || first.column_stride == 1)) return InPlace(*this);
  if (is_run) return WidenedRun(*this, room);
  if (first.row_stride != 1) return Pack(room, columns);
  const Matrices transposed{first.Transposed(), count, stride, columns, rows};
  return {room, transposed.Pack(room, rows).batch_stride, 1, rows};
}

simd::FloatMatrices Matrices::InRows(float* room) const {
  const int64_t lanes = LanesFor(columns);
  const bool is_run = IsRun(*this) && (first.column_stride == 1 || columns == 1);
  if (columns >= lanes) {
    if (!is_run) return Pack(room, RoundUp(columns, lanes));
    return IsPlainFloat(first) ? InPlace(*this) : WidenedRun(*this, room);
  }
  // The lanes beyond the last row are discarded, but stale subnormals there would slow the
  // multiply-adds.
  std::fill_n(room + (is_run ? span() : count * rows * columns), lanes, 0.0F);
  return is_run ? WidenedRun(*this, room) : Pack(room, columns);
}

simd::FloatMatrices Matrices::Pack(float* room, int64_t pitch) const {
  simd::Prefetcher none;
  simd::Matrix from = first;
  for (int64_t index = 0; index < count; ++index, from.data += stride * SizeOf(first.dtype)) {
    simd::WidenMatrix(from, rows, columns, room + index * rows * pitch, pitch, none);
  }
  return {room, rows * pitch, pitch};
}

simd::Prefetcher Matrices::PrefetcherFor(int64_t ticks) const {
  if (!IsRun(*this)) return first.PrefetcherFor(rows, columns, ticks);
  const int64_t skew = reinterpret_cast<intptr_t>(first.data) & (kCacheLineBytes - 1);
  const int64_t lines = DivideUp(skew + span() * SizeOf(first.dtype), kCacheLineBytes);
  return {first.data - skew, lines, kCacheLineBytes, kCacheLineBytes, ticks};
}

}  // namespace halfpipe::cpu
