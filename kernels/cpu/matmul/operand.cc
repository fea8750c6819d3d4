#include "kernels/cpu/matmul/operand.h"

#include <algorithm>
#include <optional>

#include "kernels/base/check.h"

namespace halfpipe::cpu {

Operand::Operand(const LoopNest& nest, std::span<const Walk> walks,
                 const ProductStep::Factor& factor, Side side)
    : nest_(nest), walks_(walks), factor_(factor), side_(side) {
  const std::optional<Window>& window = nest.accesses[factor.front().access].window;
  seam_axis_ = window ? nest.SeamAxis(*window) : nest.shape.size();
}

Operand::Block Operand::ShapeOf(const ProductStep::Part& part) const {
  const Shape& strides = nest_.accesses[part.access].layout.strides;
  return {.matrix = {nullptr, walks_[part.access].dtype, strides[line_axis()], part.depth_stride},
          .batch_stride = m_axis() > 0 ? strides[m_axis() - 1] : 0};
}

Operand::Block Operand::LargestPart() const {
  return ShapeOf(std::ranges::max(factor_, {}, [&](const ProductStep::Part& part) {
    const std::optional<Window>& window = nest_.accesses[part.access].window;
    return window ? window->end - window->begin : part.depth_end - part.depth_begin;
  }));
}

Operand::Block Operand::At(const BandMemory& memory, const Rect& area, int64_t k) const {
  const std::optional<Window>& first_window = nest_.accesses[factor_.front().access].window;
  const int64_t position =
      first_window ? walks_[first_window->position].OffsetAt(area.row, area.column) : k;
  const auto end_of = [&](const ProductStep::Part& part) {
    const std::optional<Window>& window = nest_.accesses[part.access].window;
    return window ? window->end : part.depth_end;
  };
  const auto part = std::ranges::upper_bound(factor_, position, {}, end_of);
  HP_DCHECK(part != factor_.end());

  Block block = ShapeOf(*part);
  const Walk& walk = walks_[part->access];
  const int64_t offset =
      walk.OffsetAt(area.row, area.column) + (k - part->depth_begin) * part->depth_stride;
  block.matrix = walk.MatrixAt(memory.RegionOf(walk.index), offset, block.matrix.row_stride,
                               block.matrix.column_stride);
  block.depth = part->depth_end - k;
  if (seam_axis_ == line_axis()) block.lines = end_of(*part) - position;
  if (seam_axis_ + 1 == m_axis()) block.products = end_of(*part) - position;
  return block;
}

Operand::Block Operand::Join(const BandMemory& memory, const Rect& area, int64_t count,
                             float* to) const {
  const int64_t lines = side_ == Side::kLeft ? area.rows : area.columns;
  const int64_t depth = factor_.back().depth_end;
  simd::Prefetcher none;
  Block block;
  for (int64_t line = 0; line < lines; line += block.lines) {
    Rect corner = area;
    (side_ == Side::kLeft ? corner.row : corner.column) += line;
    for (int64_t k = 0; k < depth; k += block.depth) {
      block = At(memory, corner, k);
      block.lines = std::min(block.lines, lines - line);
      for (int64_t index = 0; index < count; ++index) {
        simd::Matrix from = block.matrix;
        from.data += index * block.batch_stride * SizeOf(from.dtype);
        simd::WidenMatrix(from, block.lines, block.depth, to + (index * lines + line) * depth + k,
                          depth, none);
      }
    }
  }
  return {simd::MatrixOfFloats(to, depth), lines * depth, count, lines, depth};
}

}  // namespace halfpipe::cpu
