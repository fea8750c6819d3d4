#include "kernels/cpu/conv/filters.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/matmul/blocking.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/tensor/interleaving.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kFilterGroup = Interleaving::kRows;

std::optional<int64_t> DepthStrideOf(const PlaneStack& weights, const Taps& taps) {
  int64_t step = 1;
  int64_t covered = 1;
  for (const auto& [count, stride] : {std::pair{taps.columns.count, weights.plane.column_stride},
                                      std::pair{taps.rows.count, weights.plane.row_stride},
                                      std::pair{taps.channels.count, weights.channel_stride}}) {
    if (count == 1) continue;
    if (covered == 1) step = stride;
    if (stride != step * covered) return std::nullopt;
    covered *= count;
  }
  return step;
}

}  // namespace

int64_t FilterPanel() { return std::max(PanelColumns(), kFilterGroup); }

FilterBlock::FilterBlock(const Convolution& conv, IndexRange filters, const Taps& taps)
    : first_(conv.weights.From(filters.first, taps.channels.first, taps.rows.first,
                               taps.columns.first)),
      count_(filters.count),
      taps_(taps) {
  if (const std::optional<int64_t> stride = DepthStrideOf(first_, taps)) {
    matrix_ = first_.plane.WithStrides(*stride, first_.item_stride);
  }
}

int64_t FilterBlock::PackedFloats(int64_t filters, int64_t depth) {
  return RoundUp(filters, kFilterGroup) * depth;
}

void FilterBlock::Load(float* scratch, simd::WindowProduct& product) const {
  const int64_t depth = product.depth = taps_.depth();
  if (matrix_ && matrix_->dtype == DType::kF32) {
    const auto grouped = simd::GroupedColumns::Of(*matrix_, depth);
    if (grouped && grouped->first_whole() == 0 && count_ <= grouped->end()) {
      product.filters = reinterpret_cast<const float*>(grouped->PlainAt(0).data);
      product.group_pitch = kFilterGroup * matrix_->column_stride;
      return;
    }
  }
  product.filters = scratch;
  product.group_pitch = kFilterGroup * depth;
  simd::Prefetcher none;
  for (int64_t first = 0; first < count_; first += kFilterGroup, scratch += product.group_pitch) {
    const int64_t count = std::min(kFilterGroup, count_ - first);
    // Spare lanes are multiplied too, which is slow if they hold subnormals.
    if (count < kFilterGroup) std::fill_n(scratch, product.group_pitch, 0.0F);
    if (matrix_) {
      simd::WidenMatrix(matrix_->From(0, first), depth, count, scratch, kFilterGroup, none);
      continue;
    }
    for (int64_t tap = 0; tap < taps_.per_channel(); ++tap) {
      const simd::Matrix at =
          first_.From(first, 0, tap / taps_.columns.count, tap % taps_.columns.count).plane;
      simd::WidenMatrix(at.WithStrides(first_.channel_stride, first_.item_stride),
                        taps_.channels.count, count, scratch + tap * kFilterGroup,
                        taps_.per_channel() * kFilterGroup, none);
    }
  }
}

simd::MemoryRuns FilterBlock::Memory() const {
  if (!matrix_ || matrix_->row_stride != 1) return {};
  const int64_t bytes = taps_.depth() * SizeOf(matrix_->dtype);
  const int64_t pitch = matrix_->column_stride * SizeOf(matrix_->dtype);
  const auto grouped = simd::GroupedColumns::Of(*matrix_, taps_.depth());
  if (!grouped || grouped->end() == 0) return {matrix_->data, count_, bytes, pitch};
  return {grouped->PlainAt(0).data, DivideUp(count_, kFilterGroup), kFilterGroup * bytes,
          kFilterGroup * pitch};
}

}  // namespace halfpipe::cpu
