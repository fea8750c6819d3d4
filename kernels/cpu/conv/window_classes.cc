#include "kernels/cpu/conv/window_classes.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

// Clockwise from the top, so the even ones cut the height.
constexpr int kEdges = 4;

// The row or column of taps that windows at an edge leave out.
int64_t OutermostTap(const Taps& taps, int edge) {
  if (edge == 0 || edge == 3) return 0;
  return (edge == 2 ? taps.rows.count : taps.columns.count) - 1;
}

// The tile's rows or columns of pixels for which that lies in the padding.
IndexRange PixelsAtEdge(const ConvShape& shape, const Patch& patch, int edge) {
  const int axis = edge % 2;
  const int64_t taps = axis == 0 ? patch.taps().rows.count : patch.taps().columns.count;
  if (taps == 1 || !shape.may_skip_padding(axis)) return {0, 0};
  const int64_t pixels = axis == 0 ? patch.tile().rows.count : patch.tile().columns.count;
  const int64_t tap = OutermostTap(patch.taps(), edge);
  const int64_t start = patch.axis(axis).origin + tap * shape.window.dilation[axis];
  const auto pixels_before = [&](int64_t position) {
    return std::min(DivideUp(std::max<int64_t>(position - start, 0), shape.window.stride[axis]),
                    pixels);
  };
  if (tap == 0) return {0, pixels_before(0)};
  return {pixels_before(shape.input[axis]), pixels - pixels_before(shape.input[axis])};
}

// Fills the two tables of an edge's windows, and returns how many taps of a channel they keep.
int64_t ListKeptTaps(const Patch& patch, int edge, const int32_t* all, int64_t channels,
                     int32_t* taps, int32_t* filter_taps) {
  const Taps& window = patch.taps();
  int64_t count = 0;
  for (int64_t tap = 0; tap < window.per_channel(); ++tap) {
    const int64_t line = edge % 2 == 0 ? tap / window.columns.count : tap % window.columns.count;
    if (line == OutermostTap(window, edge)) continue;
    taps[count] = all[tap];
    filter_taps[count++] = static_cast<int32_t>(tap * Interleaving::kRows);
  }
  RepeatOffsets(taps, count, channels, patch.channel_pitch());
  RepeatOffsets(filter_taps, count, channels, window.per_channel() * Interleaving::kRows);
  return count;
}

// The most of these windows that make blocks with at most one row missing.
int64_t InFullBlocks(int64_t windows) {
  constexpr int64_t kRows = simd::Microkernels::kMaxRows;
  return windows >= (kRows - 1) * DivideUp(windows, kRows) ? windows : windows / kRows * kRows;
}

}  // namespace

absl::Status WindowClasses::Sort(const ConvShape& shape, const Patch& patch, const int32_t* taps,
                                 int64_t channels, bool skips_padding) {
  const ConvTile& tile = patch.tile();
  const int64_t pixels = tile.pixels();
  const int64_t per_channel = patch.taps().per_channel();
  thread_local Scratch window_scratch;
  thread_local Scratch tap_scratch;
  HP_ASSIGN_OR_RETURN(auto* const lists,
                      window_scratch.Get<simd::WindowPlace>((1 + kEdges) * pixels));
  HP_ASSIGN_OR_RETURN(int32_t* tables,
                      tap_scratch.Get<int32_t>(2 * kEdges * channels * per_channel));

  std::array<IndexRange, kEdges> edges;
  for (int edge = 0; edge < kEdges; ++edge) {
    edges[edge] = skips_padding ? PixelsAtEdge(shape, patch, edge) : IndexRange{0, 0};
  }
  // List 0 is of the inner windows. A corner goes to the edge that ends there, so all four edges of
  // a square get as many.
  std::array<int64_t, kEdges> counts = {};
  int64_t inner = 0;
  int32_t pixel = 0;
  for (int64_t image = 0; image < tile.images.count; ++image) {
    for (int64_t row = 0; row < tile.rows.count; ++row) {
      const bool is_top = edges[0].Has(row);
      const bool is_bottom = edges[2].Has(row);
      for (int64_t column = 0; column < tile.columns.count; ++column) {
        const simd::WindowPlace window{patch.StartOf(image, row, column), pixel++};
        const bool is_left = edges[3].Has(column);
        const bool is_right = edges[1].Has(column);
        if (!(is_top || is_right || is_bottom || is_left)) {
          lists[inner++] = window;
          continue;
        }
        const int edge = is_top && !is_left ? 0 : is_right ? 1 : is_bottom ? 2 : 3;
        lists[(1 + edge) * pixels + counts[edge]++] = window;
      }
    }
  }

  count_ = 1;
  for (int edge = 0; edge < kEdges; ++edge) {
    const std::span windows(lists + (1 + edge) * pixels, counts[edge]);
    const int64_t kept = inner > 0 ? InFullBlocks(std::ssize(windows)) : 0;
    inner = std::ranges::copy(windows.subspan(kept), lists + inner).out - lists;
    if (kept == 0) continue;
    int32_t* const filter_taps = tables + channels * per_channel;
    const int64_t count = ListKeptTaps(patch, edge, taps, channels, tables, filter_taps);
    classes_[count_++] = {windows.first(kept), tables, filter_taps, count};
    tables += 2 * channels * per_channel;
  }
  classes_[0] = {{lists, static_cast<size_t>(inner)}, taps, nullptr, per_channel};
  return absl::OkStatus();
}

}  // namespace halfpipe::cpu
