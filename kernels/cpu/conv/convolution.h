// A convolution in memory, and the parts into which its work is cut.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/compiler/graph/sliding_window.h"
#include "kernels/simd/matmul/matrix.h"

namespace halfpipe::cpu {

// Floats of any type and layout, as [items, channels, rows, columns]. An item is an image or a
// filter. Strides are in elements.
struct PlaneStack {
  simd::Matrix plane;  // the first one
  int64_t item_stride = 0;
  int64_t channel_stride = 0;

  // The part that starts at this element.
  PlaneStack From(int64_t item, int64_t channel, int64_t row = 0, int64_t column = 0) const {
    PlaneStack part{plane.From(row, column), item_stride, channel_stride};
    part.plane.data += (item * item_stride + channel * channel_stride) * SizeOf(plane.dtype);
    return part;
  }
};

struct IndexRange {
  int64_t first = 0;
  int64_t count = 1;

  int64_t end() const { return first + count; }
  bool Has(int64_t index) const { return index >= first && index < end(); }
};

// A range of indices, cut into parts that start at multiples of `step` and are as equal as can be.
struct Split {
  int64_t whole = 1;
  int64_t parts = 1;
  int64_t step = 1;

  // The fewest parts of at most `most`, which is a multiple of `step`.
  static Split Into(int64_t whole, int64_t most, int64_t step = 1) {
    return {whole, DivideUp(whole, most), step};
  }

  int64_t most_parts() const { return DivideUp(whole, step); }
  int64_t largest() const { return (*this)[0].count; }
  IndexRange operator[](int64_t index) const {
    if (parts == 1) return {0, whole};
    const int64_t least = most_parts() / parts;
    const int64_t spare = most_parts() % parts;
    const int64_t first = (least * index + std::min(index, spare)) * step;
    return {first, std::min((index < spare ? least + 1 : least) * step, whole - first)};
  }
};

// A box that is split along each axis. Its parts are numbered in row-major order, and none is
// larger than the first.
template <size_t kRank>
struct Boxes {
  std::array<Split, kRank> axes;

  int64_t size() const {
    int64_t count = 1;
    for (const Split& axis : axes) count *= axis.parts;
    return count;
  }
  std::array<IndexRange, kRank> operator[](int64_t index) const {
    std::array<IndexRange, kRank> box;
    for (size_t axis = kRank; axis-- > 0; index /= axes[axis].parts) {
      box[axis] = axes[axis][index % axes[axis].parts];
    }
    return box;
  }
};

// A part of every filter, whose elements are consecutive in the order of summation.
struct Taps {
  IndexRange channels;  // within a group
  IndexRange rows;
  IndexRange columns;

  int64_t per_channel() const { return rows.count * columns.count; }
  int64_t depth() const { return channels.count * per_channel(); }
};

// A part of the result. Its filters are consecutive, and so are its pixels in each image: it has
// several groups only if it has all their filters, and several rows only if they are whole.
struct ConvTile {
  IndexRange images;
  IndexRange groups;
  IndexRange filters;  // within a group
  IndexRange rows;
  IndexRange columns;

  int64_t image_pixels() const { return rows.count * columns.count; }
  int64_t pixels() const { return images.count * image_pixels(); }
  int64_t all_filters() const { return groups.count * filters.count; }
};

inline ConvTile TileOf(const std::array<IndexRange, 5>& box) {
  return {box[0], box[1], box[2], box[3], box[4]};
}

// What the lanes of a vector hold. Both ways give the same bits.
enum class ConvLanes : uint8_t { kFilters, kPixels };

// The sizes of a convolution, besides the number of images.
struct ConvShape {
  SlidingWindow window;
  int64_t groups = 1;
  // These two are of one group.
  int64_t channels = 1;
  int64_t filters = 1;
  // The height and the width.
  std::array<int64_t, 2> input = {};
  std::array<int64_t, 2> output = {};

  int64_t depth() const { return channels * window.taps(); }
  // Windows at an edge may leave out a row or column of taps. That loop is slower, and gains only
  // if those are a large part of the window.
  bool may_skip_padding(int axis) const {
    return window.padding[axis] > 0 && window.size[axis] >= 2 && window.size[axis] <= 4;
  }
  bool may_skip_padding() const { return may_skip_padding(0) || may_skip_padding(1); }
  int64_t FirstFilterOf(const ConvTile& tile) const {
    return tile.groups.first * filters + tile.filters.first;
  }
};

struct Convolution : ConvShape {
  PlaneStack images;
  PlaneStack weights;
};

}  // namespace halfpipe::cpu
