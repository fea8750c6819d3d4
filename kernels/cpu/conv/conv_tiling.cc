#include "kernels/cpu/conv/conv_tiling.h"

#include <algorithm>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/conv/patch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/product.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

enum TileAxis : uint8_t { kImages, kGroups, kFilters, kRows, kColumns };

constexpr double kSecondsPerConvWork = 1.3e-11;
constexpr double kMostConvTileWork = 7e7;
// With this many pixels in a tile, fetching its weights hides behind multiplying them.
constexpr int64_t kAmplePixels = 192;

int64_t FilterPanel() { return std::max(PanelColumns(), Interleaving::kRows); }

Boxes<3> ChainsOf(const ConvShape& shape) {
  const auto [rows, columns] = shape.window.size;
  return {{shape.channels, rows, columns},
          {std::clamp<int64_t>(kChainDepth / shape.window.taps(), 1, shape.channels),
           std::clamp<int64_t>(kChainDepth / columns, 1, rows),
           std::min<int64_t>(kChainDepth, columns)}};
}

ConvTile TileOfSizes(const std::array<int64_t, 5>& sizes) {
  return {{0, sizes[0]}, {0, sizes[1]}, {0, sizes[2]}, {0, sizes[3]}, {0, sizes[4]}};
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
      largest_(LargestTile()) {}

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
  const Patch patch(shape_, TileOfSizes({1, 1, 1, rows, columns}), chain, lanes);
  const double shared = tape_work_ + kCopy * ratio(patch.floats(), rows * columns) * depth /
                                         ratio(chain.depth() * shape_.filters, 1);
  if (lanes == ConvLanes::kFilters) {
    // With a single vector, each multiply-add needs a load of its own.
    const double waste = ratio(RoundUp(shape_.filters, width), shape_.filters);
    return shared + depth * waste * (shape_.filters <= width ? 1.3 : 1) + kTranspose * waste;
  }
  // Most of its loads straddle two cache lines, which few filters cannot hide.
  const int64_t windows = (rows - 1) * patch.row_pitch() + columns;
  const double waste = ratio(RoundUp(windows, width), rows * columns);
  return shared + depth * waste * std::max(1.08, ratio(3, shape_.filters)) +
         (windows > rows * columns ? kCopy : 0);
}

double ConvTiling::WorkOf(const Sizes& sizes) const {
  const ConvTile tile = TileOfSizes(sizes);
  return work_per_sum_ * static_cast<double>(tile.all_filters()) *
         static_cast<double>(tile.pixels());
}

double ConvTiling::SecondsPerImage() const {
  const double passes = std::max(
      static_cast<double>(shape_.depth()) / static_cast<double>(kChainsPerPass * kChainDepth), 1.0);
  return kSecondsPerConvWork * passes *
         WorkOf({1, shape_.groups, shape_.filters, shape_.output[0], shape_.output[1]});
}

int64_t ConvTiling::good_images() const {
  return std::min(DivideUp(kAmplePixels, shape_.output[0] * shape_.output[1]), largest_[kImages]);
}

int64_t ConvTiling::PatchFloats(const Sizes& tile) const {
  return Patch(shape_, TileOfSizes(tile), ChainAt(0), lanes_).floats();
}

// The pixels are chosen first, for one panel of filters. The patch, the sums and the packed filters
// each keep to a part of L2.
ConvTiling::Sizes ConvTiling::LargestTile() const {
  constexpr int64_t kFewPixels = 64;
  constexpr int64_t kMostPixels = 4096;
  const auto [height, width] = shape_.output;
  const int64_t patch_room = Caches().l2 * 2 / 5;
  const int64_t sums_room = Caches().l2 / 8;
  Sizes tile = {1, 1, std::min(shape_.filters, FilterPanel()), 1, 1};
  const int64_t most_pixels = CountWithin(kMostConvTileWork, WorkOf(tile),
                                          std::min(kMostPixels, sums_room / tile[kFilters]));
  const auto fill = [&](TileAxis axis, int64_t size) {
    const int64_t pixels = TileOfSizes(tile).pixels();
    int64_t& count = tile[axis];
    count = std::clamp<int64_t>(most_pixels / pixels, 1, size);
    while (count > 1 && count * pixels > kFewPixels && PatchFloats(tile) > patch_room) {
      count -= DivideUp(count, 8);
    }
    return count == size;
  };
  if (fill(kColumns, width) && fill(kRows, height) && lanes_ == ConvLanes::kFilters) {
    fill(kImages, kMostPixels);
  }

  const int64_t floats_per_filter =
      std::max(TileOfSizes(tile).pixels(), lanes_ == ConvLanes::kPixels ? ChainAt(0).depth() : 1);
  const int64_t most_filters =
      CountWithin(kMostConvTileWork * static_cast<double>(tile[kFilters]), WorkOf(tile),
                  std::max<int64_t>(sums_room / RoundUp(floats_per_filter, 16), 1));
  if (most_filters < shape_.filters) {
    tile[kFilters] = std::max(tile[kFilters], most_filters / FilterPanel() * FilterPanel());
    return tile;
  }
  tile[kFilters] = shape_.filters;
  // Groups share nothing, so a tile needs only enough of them to pay for its setup.
  if (chain_count() == 1) {
    tile[kGroups] = std::clamp<int64_t>(
        std::min(most_filters / shape_.filters, patch_room / 4 / PatchFloats(tile)), 1,
        shape_.groups);
  }
  return tile;
}

// Cutting the pixels repeats the reading of the weights, and cutting the filters repeats the patch.
bool ConvTiling::Halve(Sizes& tile, bool leaves_workers_idle) const {
  constexpr double kLeastWork = 5e5;
  constexpr double kAmpleWork = 1e7;
  constexpr int64_t kLeastPixels = 24;
  if (WorkOf(tile) < (leaves_workers_idle ? kLeastWork : kAmpleWork)) return false;
  const auto halve = [&](TileAxis axis, int64_t step = 1) {
    if (tile[axis] <= step) return false;
    tile[axis] = RoundUp(DivideUp(tile[axis], 2), step);
    return true;
  };
  const auto halve_pixels = [&](int64_t least) {
    return TileOfSizes(tile).pixels() >= 2 * least &&
           (halve(kImages) || halve(kRows) || halve(kColumns));
  };
  return halve(kGroups) || halve_pixels(kAmplePixels) || halve(kFilters, FilterPanel()) ||
         (leaves_workers_idle && halve_pixels(kLeastPixels));
}

Boxes<5> ConvTiling::Cut(int64_t images, int workers) const {
  // Cores seldom run equally fast, so each gets several tiles.
  constexpr int kTilesPerWorker = 2;
  Boxes<5> tiles{{images, shape_.groups, shape_.filters, shape_.output[0], shape_.output[1]}};
  for (size_t axis = 0; axis < tiles.part.size(); ++axis) {
    const int64_t step = axis == kFilters ? FilterPanel() : 1;
    tiles.part[axis] =
        std::min(EvenPart(tiles.whole[axis], largest_[axis], step), tiles.whole[axis]);
  }
  while (workers > 1 && tiles.size() < kTilesPerWorker * workers &&
         Halve(tiles.part, tiles.size() % workers != 0)) {
  }
  return tiles;
}

}  // namespace halfpipe::cpu
