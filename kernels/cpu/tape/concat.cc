#include "kernels/cpu/tape/concat.h"

#include <algorithm>

#include "kernels/base/check.h"

namespace halfpipe::cpu {
namespace {

// The part of `rect` inside a window. The coordinate is `first` at the rectangle's corner, and
// counts either its rows, or its columns, or neither. The result may have no rows or no columns.
Rect InsideWindow(Rect rect, const Walk& position, int64_t first, const Window& window) {
  const auto clip = [&](int64_t& start, int64_t& size) {
    const int64_t skipped = std::clamp<int64_t>(window.begin - first, 0, size);
    start += skipped;
    size = std::clamp(window.end - first, skipped, size) - skipped;
  };
  if (position.columns.stride() == 1) {
    clip(rect.column, rect.columns);
  } else if (position.rows.stride() == 1) {
    clip(rect.row, rect.rows);
  } else if (first < window.begin || first >= window.end) {
    rect.rows = 0;
  }
  return rect;
}

// The coordinate at the far corner of `rect`, which has `first` at its near one.
int64_t LastIn(const Rect& rect, const Walk& position, int64_t first) {
  return first + (rect.rows - 1) * position.rows.stride() +
         (rect.columns - 1) * position.columns.stride();
}

}  // namespace

std::span<const int> ConcatReader::PartsFrom(int64_t coordinate) const {
  const auto is_earlier = [&](int part) { return walks[part].access->window->end <= coordinate; };
  return {std::ranges::partition_point(parts, is_earlier), parts.end()};
}

std::byte* ConcatReader::DenseAddress(const Rect& block, DType dtype) const {
  const Walk& along = walks[position];
  if (!along.IsEvenOver(block)) return nullptr;
  const int64_t first = along.OffsetAt(block.row, block.column);
  const int64_t last = LastIn(block, along, first);
  const std::span<const int> later = PartsFrom(first);
  HP_DCHECK(!later.empty());
  const int part = later.front();
  const Walk& walk = walks[part];
  const bool is_dense = regions[part].interleaved == nullptr && walk.IsEvenOver(block) &&
                        (block.columns == 1 || walk.columns.stride() == 1) &&
                        (block.rows == 1 || walk.rows.stride() == block.columns);
  if (last >= walk.access->window->end || walk.dtype != dtype || !is_dense) return nullptr;
  return walk.StripAt(regions[part], block).data;
}

void ConcatReader::Collect(const Rect& block, DType dtype, Strip to) const {
  ForEachEvenPart(walks[position], block, [&](const Rect& even, int64_t first) {
    const int64_t last = LastIn(even, walks[position], first);
    for (const int part : PartsFrom(first)) {
      const Walk& walk = walks[part];
      if (walk.access->window->begin > last) break;
      const Rect inside = InsideWindow(even, walks[position], first, *walk.access->window);
      if (inside.rows == 0 || inside.columns == 0) continue;
      const Rect from{block.row + inside.row, inside.rows, block.column + inside.column,
                      inside.columns};
      const Strip target{to.Row(inside.row) + inside.column * SizeOf(dtype), to.pitch};
      if (dtype == LaneType(LaneOf(dtype))) {
        CollectLanes(walk, regions[part], from, target);
      } else {
        cpu::Collect(walk, regions[part], from, target);
      }
    }
  });
}

}  // namespace halfpipe::cpu
