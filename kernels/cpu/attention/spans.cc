#include "kernels/cpu/attention/spans.h"

#include <algorithm>

namespace halfpipe::cpu {

Spans::Spans(std::span<const AttentionStep::Span> spans, std::span<const Walk> walks)
    : spans_(spans), walks_(walks) {
  ends_.reserve(spans.size());
  int64_t end = 0;
  for (const AttentionStep::Span& span : spans) ends_.push_back(end += span.length);
}

Spans::Run Spans::RunFrom(const BandMemory& memory, int64_t row, int64_t position) const {
  const auto end = std::ranges::upper_bound(ends_, position);
  const AttentionStep::Span& span = spans_[end - ends_.begin()];
  const Walk& walk = walks_[span.access];
  const int64_t length = *end - position;
  const int64_t offset = walk.OffsetAt(row, 0) + (span.length - length) * span.position_stride;
  return {
      walk.MatrixAt(memory.RegionOf(walk.index), offset, span.position_stride, span.feature_stride),
      length};
}

int64_t Spans::SharingRows(const LoopNest& nest) const {
  int64_t rows = 1;
  for (size_t axis = nest.shape.size() - 1; axis-- > 0;) {
    const auto moves = [&](const AttentionStep::Span& span) {
      return nest.accesses[span.access].layout.strides[axis] != 0;
    };
    if (nest.shape[axis] > 1 && std::ranges::any_of(spans_, moves)) break;
    rows *= nest.shape[axis];
  }
  return rows;
}

}  // namespace halfpipe::cpu
