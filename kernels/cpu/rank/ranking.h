// Selects the k best elements of each row, for a top-k.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/rank/keys.h"

namespace halfpipe::cpu {

// The sizes of a top-k, and where its results go.
class Ranks {
 public:
  Ranks(const StepContext& context, const TopKStep& top_k);

  int64_t rows() const { return rows_; }
  int64_t length() const { return length_; }
  int64_t k() const { return k_; }
  // Whether the scores are i64 lanes, and not f32.
  bool are_integers() const { return are_integers_; }

  // Stores a rectangle of rows and ranks, which is either whole rows or a part of one. `fill`
  // writes its scores, as lanes, and their columns, to two dense arrays.
  absl::Status Store(const Share& share, const Rect& area,
                     absl::FunctionRef<void(void* scores, int64_t* columns)> fill) const;

 private:
  int64_t rows_;
  int64_t length_;
  int64_t k_;
  bool are_integers_;
  Walk values_;
  Walk positions_;
};

// A ranking keeps its state at the start of the share's workspace. The caller runs pass 0 to
// initialize that, then calls Offer() once for each element, in any order and from any thread, and
// then runs passes 1 to closing_passes(), which sort and store the results.
class Ranking {
 public:
  // A bound on the memory of a ranking itself, without its workspace.
  static constexpr int64_t kMostBytes = 384;

  virtual ~Ranking() = default;

  virtual int64_t workspace_row_bytes() const = 0;
  virtual int closing_passes() const { return 1; }
  // A rough estimate for the whole step on one core.
  virtual double seconds() const = 0;
  virtual int64_t TileCount(const Share& share, int pass) const = 0;
  virtual absl::Status RunTile(const Share& share, int pass, int64_t tile) const = 0;
  virtual void Offer(const Share& share, const Rect& block, Strip lanes) const = 0;
};

// For short rows. Keeps every score, and then ranks a different row in each lane.
std::unique_ptr<Ranking> MakeShortRowRanking(const Ranks& ranks);
// For the best one of some hundreds or thousands of floats. Keeps only that.
std::unique_ptr<Ranking> MakeBestRanking(const Ranks& ranks);
// Keeps a few times k candidates for each row, and sorts them within one tile.
std::unique_ptr<Ranking> MakeRunningRanking(const Ranks& ranks);
// For a very large k. Keeps every element, and merge-sorts each row over many tiles.
std::unique_ptr<Ranking> MakeSortingRanking(const Ranks& ranks);
// Whichever suits the sizes.
std::unique_ptr<Ranking> MakeRanking(const Ranks& ranks);

}  // namespace halfpipe::cpu
