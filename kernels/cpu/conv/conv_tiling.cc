#include "kernels/cpu/conv/conv_tiling.h"

#include <algorithm>

#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/conv/filters.h"
#include "kernels/cpu/conv/patch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/product.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

enum TileAxis : uint8_t { kImageAxis, kGroupAxis, kFilterAxis, kRowAxis, kColumnAxis };

constexpr double kSecondsPerConvWork = 1.3e-11;
constexpr double kMostConvTileWork = 7e7;
// With this many pixels in a tile, fetching its weights hides behind multiplying them.
constexpr int64_t kAmplePixels = 192;
// Even parts of up to this many are about as large.
constexpr int64_t kMostAmplePixels = 256;

// In floats.
int64_t PatchRoom() { return Caches().l2 * 2 / 5; }
int64_t SumsRoom() { return Caches().l2 / 4; }

Boxes<3> ChainsOf(const ConvShape& shape) {
  const auto [rows, columns] = shape.window.size;
  return {Split::Into(shape.channels, std::max<int64_t>(kChainDepth / shape.window.taps(), 1)),
          Split::Into(rows, std::max<int64_t>(kChainDepth / columns, 1)),
          Split::Into(columns, kChainDepth)};
}

int64_t CountWithin(double room, double each, int64_t most) {
  return static_cast<int64_t>(std::clamp(room / each, 1.0, static_cast<double>(most)));
}

}  // namespace

ConvTiling::ConvTiling(const ConvShape& shape, double tape_seconds, std::optional<ConvLanes> lanes)
    : shape_(shape),
      chains_(ChainsOf(shape)),
      tape_work_(tape_seconds / kSecondsPerConvWork),
      lanes_(lanes.value_or(WorkPerSum(ConvLanes::kFilters) <= WorkPerSum(ConvLanes::kPixels)
                                ? ConvLanes::kFilters
                                : ConvLanes::kPixels)),
      work_per_sum_(WorkPerSum(lanes_)),
      most_pixels_(MostPixels()) {}

Taps ConvTiling::ChainAt(int64_t index) const {
  const auto [channels, rows, columns] = chains_[index];
  return {channels, rows, columns};
}

// For one pass. The two ways differ in how many lanes they waste, and in what must be copied.
double ConvTiling::WorkPerSum(ConvLanes lanes) const {
  constexpr double kCopy = 6;
  constexpr double kTranspose = 14;
  constexpr int64_t kTypicalSide = 1024;
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  const int64_t width = simd::BestMicrokernels().lanes;
  const double depth = ratio(std::min(shape_.depth(), kChainsPerPass * kChainDepth), 1);
  const int64_t columns = std::min(shape_.output[1], kTypicalSide);
  const int64_t rows = std::min(shape_.output[0], kTypicalSide / columns);
  const Taps chain = ChainAt(0);
  const Patch patch(shape_, {.rows = {0, rows}, .columns = {0, columns}}, chain, lanes);
  const double shared = tape_work_ + kCopy * ratio(patch.floats(), rows * columns) * depth /
                                         ratio(chain.depth() * shape_.filters, 1);
  if (lanes == ConvLanes::kFilters) {
    // With a single vector, each multiply-add needs a load of its own.
    const double waste = ratio(RoundUp(shape_.filters, width), shape_.filters);
    return shared + depth * waste * (shape_.filters <= width ? 1.3 : 1) + kTranspose * waste;
  }
  // Most of its loads straddle two cache lines, which few filters cannot hide.
  const auto [lines, windows] = patch.Rows();
  const double waste = ratio(lines * RoundUp(windows, width), rows * columns);
  return shared + depth * waste * std::max(1.15, ratio(3, shape_.filters)) +
         (lines * windows > rows * columns ? kCopy : 0);
}

double ConvTiling::WorkOf(const ConvTile& tile) const {
  return work_per_sum_ * static_cast<double>(tile.all_filters()) *
         static_cast<double>(tile.pixels());
}

double ConvTiling::SecondsPerImage() const {
  const double passes = std::max(
      static_cast<double>(shape_.depth()) / static_cast<double>(kChainsPerPass * kChainDepth), 1.0);
  return kSecondsPerConvWork * passes *
         WorkOf({.groups = {0, shape_.groups},
                 .filters = {0, shape_.filters},
                 .rows = {0, shape_.output[0]},
                 .columns = {0, shape_.output[1]}});
}

int64_t ConvTiling::good_images() const {
  return std::min(DivideUp(kAmplePixels, most_pixels_.image_pixels()), most_pixels_.images.count);
}

int64_t ConvTiling::PatchFloats(const ConvTile& tile) const {
  return Patch(shape_, tile, ChainAt(0), lanes_).floats();
}

// Tiles that share their pixels each fill the same patch, so pixels beyond an ample number are
// taken only if all the filters still fit. The patch and the sums each keep to a part of L2.
ConvTile ConvTiling::MostPixels() const {
  constexpr int64_t kFewPixels = 64;
  constexpr int64_t kMostPixels = 4096;
  ConvTile tile{.filters = {0, std::min(shape_.filters, FilterPanel())}};
  const int64_t with_all_filters =
      CountWithin(kMostConvTileWork, WorkOf({.filters = {0, shape_.filters}}),
                  std::max<int64_t>(SumsRoom() / 2 / shape_.filters, 1));
  const int64_t most = CountWithin(kMostConvTileWork, WorkOf(tile),
                                   std::clamp(with_all_filters, kMostAmplePixels, kMostPixels));
  const auto fits = [&] {
    const int64_t room = tile.pixels() > kMostAmplePixels ? PatchRoom() / 2 : PatchRoom();
    return tile.pixels() <= kFewPixels || PatchFloats(tile) <= room;
  };
  const auto fill = [&](IndexRange& axis, int64_t size) {
    axis.count = std::clamp<int64_t>(most / tile.pixels(), 1, size);
    while (axis.count > 1 && !fits()) {
      axis.count -= DivideUp(axis.count, 8);
    }
    return axis.count == size;
  };
  if (fill(tile.columns, shape_.output[1]) && fill(tile.rows, shape_.output[0]) &&
      lanes_ == ConvLanes::kFilters) {
    fill(tile.images, kMostPixels);
  }
  return tile;
}

Boxes<5> ConvTiling::Cut(int64_t images, int workers) const {
  Boxes<5> tiles{Split::Into(images, most_pixels_.images.count), Split::Into(shape_.groups, 1),
                 Split{.whole = shape_.filters, .step = FilterPanel()},
                 Split::Into(shape_.output[0], most_pixels_.rows.count),
                 Split::Into(shape_.output[1], most_pixels_.columns.count)};
  ConvTile tile = TileOf(tiles[0]);
  tile.filters.count = 1;
  // With pixels in the lanes, all of a tile's filters are packed at once.
  const int64_t filter_floats =
      OddLinesOf(std::max(tile.pixels(), lanes_ == ConvLanes::kPixels ? ChainAt(0).depth() : 1));
  const int64_t most_filters = CountWithin(kMostConvTileWork, WorkOf(tile),
                                           std::max<int64_t>(SumsRoom() / filter_floats, 1));
  if (most_filters < shape_.filters) {
    const int64_t panels = std::max<int64_t>(most_filters / FilterPanel(), 1);
    tiles.axes[kFilterAxis].parts = DivideUp(shape_.filters, panels * FilterPanel());
  } else if (shape_.groups > 1 && chain_count() == 1) {
    // Groups share nothing, so a tile needs only enough of them to pay for its setup.
    const int64_t groups =
        std::min(most_filters / shape_.filters, PatchRoom() / PatchFloats(tile)) / 4;
    tiles.axes[kGroupAxis] = Split::Into(shape_.groups, std::max<int64_t>(groups, 1));
  }
  ShareAmong(workers, tiles);
  return tiles;
}

// Cuts further until each worker gets as many tiles. More parts of the pixels repeat the reading of
// the weights, and more parts of the filters repeat the patch.
void ConvTiling::ShareAmong(int workers, Boxes<5>& tiles) const {
  constexpr double kLeastWork = 2e5;
  constexpr int64_t kManyForEach = 16;
  constexpr int64_t kLeastPixels = 24;
  if (tiles.size() >= kManyForEach * workers) return;
  const int64_t wanted = CountWithin(WorkOf(TileOf(tiles[0])) * static_cast<double>(tiles.size()),
                                     kLeastWork, RoundUp(tiles.size(), workers));
  const auto cut = [&](TileAxis axis, int64_t least_pixels) {
    if (tiles.size() >= wanted) return;
    Split& split = tiles.axes[axis];
    const ConvTile tile = TileOf(tiles[0]);
    // A tile's pixels in an image must stay consecutive.
    if (axis == kColumnAxis && tile.rows.count > 1) return;
    const int64_t pixels = tile.pixels() * split.parts;
    const int64_t most = least_pixels > 0 ? pixels / least_pixels : wanted;
    split.parts = std::max(split.parts, std::min({DivideUp(wanted, tiles.size() / split.parts),
                                                  most, split.most_parts()}));
  };
  cut(kGroupAxis, 0);
  for (const TileAxis axis : {kImageAxis, kRowAxis, kColumnAxis}) cut(axis, kAmplePixels);
  cut(kFilterAxis, 0);
  for (const TileAxis axis : {kImageAxis, kRowAxis, kColumnAxis}) cut(axis, kLeastPixels);
}

}  // namespace halfpipe::cpu
