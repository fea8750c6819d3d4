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

}  // namespace

std::byte* ConcatReader::DenseAddress(const Rect& block, DType dtype) const {
  const Walk& along = walks[position];
  if (!along.IsEvenOver(block)) return nullptr;
  const int64_t first = along.OffsetAt(block.row, block.column);
  const int64_t last =
      first + (block.rows - 1) * along.rows.stride() + (block.columns - 1) * along.columns.stride();
  const auto part = std::ranges::partition_point(
      parts, [&](int access) { return walks[access].access->window->end <= first; });
  HP_DCHECK(part != parts.end());
  const Walk& walk = walks[*part];
  const bool is_dense = regions[*part].interleaved == nullptr && walk.IsEvenOver(block) &&
                        (block.columns == 1 || walk.columns.stride() == 1) &&
                        (block.rows == 1 || walk.rows.stride() == block.columns);
  if (last >= walk.access->window->end || walk.dtype != dtype || !is_dense) return nullptr;
  return walk.StripAt(regions[*part], block).data;
}

void ConcatReader::Collect(const Rect& block, DType dtype, Strip to) const {
  ForEachEvenPart(walks[position], block, [&](const Rect& even, int64_t first) {
    for (const int part : parts) {
      const Walk& walk = walks[part];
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
