// The running best of each row, for a tape that ends in a kTopK.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/tape_program.h"

namespace halfpipe::cpu {

// Its state lies at the start of a share's workspace. A kernel clears it in one pass, offers each
// element once in the next, in any order and from any thread, and stores the best in a third.
class Ranking {
 public:
  Ranking(const Step& step, const TapeProgram& program);

  int64_t workspace_row_bytes() const;
  // For Clear() and for Store().
  int64_t TileCount(const Share& share) const { return DivideUp(share.rows(), tile_rows_); }

  void Clear(const Share& share, int64_t tile) const;
  void Offer(const Share& share, const Rect& block, Strip lanes) const;
  void Store(const Share& share, int64_t tile) const;

 private:
  struct Row;

  Row& RowOf(const Share& share, int64_t row) const;
  template <typename T>
  void OfferRow(Row& row, const T* lanes, int64_t first_column, int64_t count) const;

  int64_t k_;
  int64_t capacity_;
  int64_t tile_rows_;
  bool integers_;
  Walk values_;
  Walk indices_;
};

}  // namespace halfpipe::cpu
