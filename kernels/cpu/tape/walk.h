// A step's index space as rows and columns, and how an access moves through memory along each.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/strip.h"
#include "kernels/simd/matmul/matrix.h"

namespace halfpipe::cpu {

// An index space flattened to two dimensions, which is how tapes run: the leading axes number the
// rows, and the others the columns. Rows are "even" in an access if one stride separates them all.
struct Frame {
  // With `always_even_rows`, blocks never span two matrices of the last two axes, however small.
  explicit Frame(const LoopNest& nest, bool always_even_rows = false);

  size_t outer_rank = 0;  // how many leading axes number the rows
  int64_t columns = 1;
  // No block crosses a multiple of this many rows. If `even_rows`, that keeps a block within the
  // innermost row axis, so its rows are evenly spaced in every access.
  int64_t plane_rows = kMaxElements;
  bool even_rows = true;
};

// Maps a flat index over some axes of an access to an offset. Axes are merged where their strides
// allow, and are "even" if a single stride remains.
class Axes {
 public:
  Axes(const Shape& shape, const Shape& strides, size_t begin, size_t end);

  int64_t OffsetAt(int64_t index) const {
    return is_even() ? index * stride() : UnevenOffsetAt(index);
  }
  // How many indices from `index` on are stride() apart.
  int64_t RunFrom(int64_t index) const {
    return is_even() ? kMaxElements : axes_.back().size - index % axes_.back().size;
  }
  int64_t stride() const { return axes_.back().stride; }
  bool is_even() const { return axes_.size() == 1; }
  bool Steps(int64_t step) const { return is_even() && stride() == step; }

  // Goes through the runs of indices that are stride() apart, mostly with no division.
  class Runs {
   public:
    Runs(const Axes& axes, int64_t index) : axes_(axes), index_(index) { Seek(); }

    int64_t offset() const { return offset_; }
    int64_t size() const { return size_; }
    void Next() {
      index_ += size_;
      if (--siblings_ <= 0) return Seek();
      const Axis& inner = axes_.axes_.back();
      offset_ += axes_.axes_.rbegin()[1].stride - (inner.size - size_) * inner.stride;
      size_ = inner.size;
    }

   private:
    void Seek() {
      offset_ = axes_.OffsetAt(index_);
      size_ = axes_.RunFrom(index_);
      if (axes_.is_even()) return;
      const int64_t count = axes_.axes_.rbegin()[1].size;
      siblings_ = count - index_ / axes_.axes_.back().size % count;
    }

    const Axes& axes_;
    int64_t index_;
    int64_t offset_ = 0;
    int64_t size_ = 0;
    int64_t siblings_ = 0;  // the runs left along the next axis out, with this one
  };

  int64_t heap_bytes() const {
    const auto capacity = static_cast<int64_t>(axes_.capacity());
    return capacity > kInlinedAxes ? capacity * kBytes<Axis> + kAllocationOverhead : 0;
  }

 private:
  struct Axis {
    int64_t size = 1;
    int64_t stride = 0;
  };

  int64_t UnevenOffsetAt(int64_t index) const;

  static constexpr int kInlinedAxes = 2;
  absl::InlinedVector<Axis, kInlinedAxes> axes_;
};

// How one access moves through its buffer along the frame's rows and columns.
struct Walk {
  Walk(std::span<const Buffer> buffers, const LoopNest& nest, const Frame& frame, int index);

  int64_t OffsetAt(int64_t row, int64_t column) const {
    return access->layout.offset + rows.OffsetAt(row) + columns.OffsetAt(column);
  }
  std::byte* Address(Region region, int64_t offset) const {
    return region.data + (offset - region.first) * SizeOf(dtype);
  }
  simd::Matrix MatrixAt(Region region, int64_t offset, int64_t row_stride,
                        int64_t column_stride) const {
    return {Address(region, offset), dtype, row_stride, column_stride, region.interleaved};
  }
  // Whether one row stride and one column stride reach all of the block.
  bool IsEvenOver(const Rect& block) const {
    return rows.RunFrom(block.row) >= block.rows && columns.RunFrom(block.column) >= block.columns;
  }
  // For a block whose rows are evenly spaced.
  Strip StripAt(Region region, const Rect& block) const {
    return {Address(region, OffsetAt(block.row, block.column)), rows.stride() * SizeOf(dtype)};
  }

  const Access* access;
  int index;  // of `access` in its nest
  DType dtype;
  Axes rows;
  Axes columns;
};

// Cuts a block, which is not empty, into parts with one row stride and one column stride, and calls
// `visit` with each part, relative to the block, and the offset of its first element.
template <typename Visit>
void ForEachEvenPart(const Walk& walk, const Rect& block, Visit visit) {
  const Axes::Runs first_columns(walk.columns, block.column);
  Rect part;
  for (Axes::Runs rows(walk.rows, block.row);; rows.Next()) {
    part.rows = std::min(rows.size(), block.rows - part.row);
    part.column = 0;
    for (Axes::Runs columns = first_columns;; columns.Next()) {
      part.columns = std::min(columns.size(), block.columns - part.column);
      visit(part, walk.access->layout.offset + rows.offset() + columns.offset());
      part.column += part.columns;
      if (part.column == block.columns) break;
    }
    part.row += part.rows;
    if (part.row == block.rows) break;
  }
}

// Strided copies of a block, with no conversion: from a buffer to dense rows, and back.
void Collect(const Walk& walk, Region from, const Rect& block, Strip to);
void Scatter(const Walk& walk, Strip from, const Rect& block, Region to);
// Like Collect(), with each element converted to an f32 or i64 lane.
void CollectLanes(const Walk& walk, Region from, const Rect& block, Strip to);
// Writes the offsets of an iota's walk, in its type.
void WriteOffsets(const Walk& walk, const Rect& block, Strip to);
// Fills each row of `to` with the first element of that row of `from`.
void Splat(Strip from, int64_t element_bytes, const Rect& block, Strip to);

}  // namespace halfpipe::cpu
