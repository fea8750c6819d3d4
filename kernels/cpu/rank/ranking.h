// Selects the k best elements of each row, for a top-k.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/walk.h"

namespace halfpipe::cpu {

// An element of a row, encoded so that the best sorts first, and ties go to the lowest column.
struct Ranked {
  int64_t key;    // ordered as the values are, with NaN on top and both zeros as 0
  int64_t place;  // twice the column, plus 1 if the value is -0, so that its sign survives

  static Ranked Of(int64_t value, int64_t column) { return {value, 2 * column}; }
  static Ranked Of(float value, int64_t column) {
    const int64_t size = std::bit_cast<int32_t>(std::isnan(value) ? NAN : std::abs(value));
    return {value < 0 ? -size : size, 2 * column + (value == 0 && std::signbit(value) ? 1 : 0)};
  }

  float real() const {
    const auto size = std::bit_cast<float>(static_cast<int32_t>(std::abs(key)));
    return key < 0 || place % 2 == 1 ? -size : size;
  }
  bool operator<(const Ranked& other) const {
    return key != other.key ? key > other.key : place < other.place;
  }
};

// A ranking keeps its state at the start of the share's workspace. The caller runs pass 0 to
// initialize that, then calls Offer() once for each element, in any order and from any thread, and
// then runs passes 1 to closing_passes(), which sort and store the results.
class Ranking {
 public:
  // A bound on the memory of a ranking itself, without its workspace.
  static constexpr int64_t kMostBytes = 320;

  virtual ~Ranking() = default;

  virtual int64_t workspace_row_bytes() const = 0;
  virtual int closing_passes() const = 0;
  virtual int64_t TileCount(const Share& share, int pass) const = 0;
  virtual absl::Status RunTile(const Share& share, int pass, int64_t tile) const = 0;
  virtual void Offer(const Share& share, const Rect& block, Strip lanes) const = 0;

  // A rough estimate for the whole step on one core.
  double seconds() const;

 protected:
  Ranking(const StepContext& context, const TopKStep& top_k);

  int64_t k() const { return k_; }
  int64_t length() const { return length_; }

  // Calls `visit(row, lanes)` with the lanes as floats or as integers.
  template <typename Visit>
  void ForEachRow(const Rect& block, Strip lanes, Visit visit) const {
    for (int64_t row = 0; row < block.rows; ++row) {
      if (integers_) {
        visit(block.row + row, reinterpret_cast<const int64_t*>(lanes.Row(row)));
      } else {
        visit(block.row + row, reinterpret_cast<const float*>(lanes.Row(row)));
      }
    }
  }

  // Writes the values and positions of a rectangle of rows and ranks. `sorted` returns a row's
  // entries, best first.
  absl::Status Store(const Share& share, const Rect& ranks,
                     absl::FunctionRef<const Ranked*(int64_t row)> sorted) const;

 private:
  int64_t rows_;
  int64_t k_;
  int64_t length_;
  bool integers_;
  Walk values_;
  Walk indices_;
};

// Keeps at most 2k candidates for each row, and sorts them within one tile.
std::unique_ptr<Ranking> MakeRunningRanking(const StepContext& context, const TopKStep& top_k);
// For a very large k. Keeps every element, and merge-sorts each row over many tiles.
std::unique_ptr<Ranking> MakeSortingRanking(const StepContext& context, const TopKStep& top_k);
// Whichever suits the step.
std::unique_ptr<Ranking> MakeRanking(const StepContext& context, const TopKStep& top_k);

}  // namespace halfpipe::cpu
