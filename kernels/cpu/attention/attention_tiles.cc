#include "kernels/cpu/attention/attention_tiles.h"

#include <algorithm>

#include "kernels/cpu/attention/query_set.h"

namespace halfpipe::cpu {
namespace {

constexpr double kSecondsPerFeature = 2e-11;
// A weight costs as much as this many multiply-adds, and packing a block as this many queries.
constexpr double kFeaturesPerWeight = 24;
constexpr double kQueriesPerPacking = 8;

// A shorter tile is not worth handing to another core, and a longer one would keep a cancelled call
// running. Up to an ample one, tiles grow to save the cost of handing them out.
constexpr double kLeastTileSeconds = 4e-6;
constexpr double kAmpleTileSeconds = 200e-6;
constexpr double kMostTileSeconds = 20e-3;
// Neither cores nor causal tiles run equally fast. To balance the load each core gets several,
// provided that they keep enough queries to pay for packing.
constexpr int64_t kBalancingTiles = 4;
constexpr int64_t kAmpleQueries = 48;

// More rows than this fill the cores by themselves.
constexpr int64_t kMostSplitRows = 512;
constexpr int64_t kMostSplitFloats = 512 << 10;
// Each pass takes memory in the lowered plan.
constexpr int64_t kMostRounds = 1 << 16;

// How many items of `each` seconds fit in `seconds`, and at least one.
int64_t CountWithin(double seconds, double each) {
  return std::max<int64_t>(static_cast<int64_t>(seconds / each), 1);
}

}  // namespace

AttentionTiles::AttentionTiles(const AttentionSize& size)
    : size_(size),
      blocks_(DivideUp(size.keys, kBlockKeys)),
      set_rows_(std::min(size.sharing_rows, QuerySet::MostRows(size.depth, size.width))) {
  const int64_t least_blocks = DivideUp(blocks_, kMostRounds);
  if (blocks_ > 1 && size.rows <= kMostSplitRows) {
    round_blocks_ = kMostSplitFloats / (size.rows * simd::Summaries::PitchFor(size.width));
    splits_keys_ = round_blocks_ > least_blocks;
  }
  if (!splits_keys_) {
    const double block_seconds = SecondsPerKey() * static_cast<double>(set_rows_ * kBlockKeys);
    round_blocks_ = std::max(CountWithin(kMostTileSeconds, block_seconds), least_blocks);
  }
  round_blocks_ = EvenPart(blocks_, round_blocks_);
}

double AttentionTiles::seconds() const {
  return static_cast<double>(size_.rows) *
         (size_.mean_visible_keys * SecondsPerKey() + SecondsToFinishRow());
}

Grid AttentionTiles::ForSummarizing(const Share& share, int64_t round) const {
  const Rect area = AreaOf(share, round);
  const double keys =
      std::min(size_.mean_visible_keys, static_cast<double>(area.columns * kBlockKeys));
  const double row_seconds = keys * SecondsPerKey() + SecondsToFinishRow();
  const double of_worker = row_seconds * static_cast<double>(area.rows) / share.workers;
  const double tile_seconds = std::clamp(of_worker / (share.workers > 1 ? kBalancingTiles : 1),
                                         kLeastTileSeconds, kAmpleTileSeconds);
  if (splits_keys_) {
    // Blocks are cut first, since that packs nothing twice.
    const double block_seconds = row_seconds / static_cast<double>(area.columns);
    const int64_t least_rows = area.columns >= share.workers ? set_rows_ : kAmpleQueries;
    return Cut(area,
               std::max(CountWithin(tile_seconds, block_seconds), std::min(least_rows, set_rows_)),
               CountWithin(tile_seconds, block_seconds * static_cast<double>(area.rows)));
  }
  int64_t least_rows = set_rows_;
  if (share.workers > 1) {
    const int64_t rows = DivideUp(area.rows, share.workers);
    least_rows = std::min({set_rows_, rows, std::max(rows / kBalancingTiles, kAmpleQueries)});
  }
  return Cut(area, std::max(CountWithin(tile_seconds, row_seconds), least_rows), area.columns);
}

Grid AttentionTiles::ForMerging(const Share& share, int64_t round) const {
  constexpr double kSecondsPerMergedFloat = 1.5e-10;
  const Rect area = AreaOf(share, round);
  const auto floats = static_cast<double>(area.columns * simd::Summaries::PitchFor(size_.width));
  const double row_seconds = floats * kSecondsPerMergedFloat + SecondsToFinishRow();
  const double tile_seconds =
      std::clamp(row_seconds * static_cast<double>(area.rows) / share.workers, kLeastTileSeconds,
                 kAmpleTileSeconds);
  return {area, EvenPart(area.rows, CountWithin(tile_seconds, row_seconds) + 1), area.columns};
}

double AttentionTiles::SecondsPerKey() const {
  const auto features = static_cast<double>(size_.depth + size_.width);
  return kSecondsPerFeature *
         (features * (1 + kQueriesPerPacking / static_cast<double>(set_rows_)) +
          kFeaturesPerWeight);
}

double AttentionTiles::SecondsToFinishRow() const {
  constexpr double kSecondsPerRow = 40e-9;
  return kSecondsPerRow + static_cast<double>(size_.width) * size_.tape_seconds;
}

Rect AttentionTiles::AreaOf(const Share& share, int64_t round) const {
  const int64_t first = round * round_blocks_;
  return {share.begin, share.rows(), first, std::min(round_blocks_, blocks_ - first)};
}

Grid AttentionTiles::Cut(Rect area, int64_t rows, int64_t blocks) const {
  int64_t step = simd::Microkernels::kMaxRows;
  if (rows >= size_.sharing_rows || size_.sharing_rows <= step) {
    step = size_.sharing_rows;
    area.rows += area.row % step;
    area.row -= area.row % step;
  }
  return {area, EvenPart(area.rows, rows / step * step, step), EvenPart(area.columns, blocks)};
}

}  // namespace halfpipe::cpu
