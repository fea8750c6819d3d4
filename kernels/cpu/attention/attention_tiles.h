// How an attention step is cut into passes and tiles.
#pragma once

#include <cstdint>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

struct AttentionSize {
  int64_t rows = 1;
  // Each run of this many rows shares its keys and values.
  int64_t sharing_rows = 1;
  int64_t depth = 1;
  int64_t width = 1;
  int64_t keys = 1;
  double mean_visible_keys = 1;
  double tape_seconds = 0;  // for one element
};

// The blocks of keys are taken in rounds, which bound the time of a tile and the size of the
// workspace. Most steps need only one. A round is one pass of tiles that each have some rows.
//
// Few rows would leave cores idle, so their keys are split among the tiles too. A round then has
// two passes: one leaves a summary of each block in the workspace, and the next merges those.
class AttentionTiles {
 public:
  explicit AttentionTiles(const AttentionSize& size);

  bool splits_keys() const { return splits_keys_; }
  int64_t rounds() const { return DivideUp(blocks_, round_blocks_); }
  int64_t round_blocks() const { return round_blocks_; }
  // The most rows of a QuerySet.
  int64_t set_rows() const { return set_rows_; }
  // On one core.
  double seconds() const;

  // In these grids a column is a block of keys. The first row of a grid may lie before the share,
  // so that tiles start where keys change.
  Grid ForSummarizing(const Share& share, int64_t round) const;
  Grid ForMerging(const Share& share, int64_t round) const;

 private:
  double SecondsPerKey() const;
  double SecondsToFinishRow() const;
  Rect AreaOf(const Share& share, int64_t round) const;
  // Cuts `area` into tiles of at most about `rows` rows and `blocks` blocks.
  Grid Cut(Rect area, int64_t rows, int64_t blocks) const;

  AttentionSize size_;
  int64_t blocks_;
  int64_t set_rows_;
  bool splits_keys_ = false;
  int64_t round_blocks_ = 1;
};

}  // namespace halfpipe::cpu
