// For a small k, each row keeps its k best so far by insertion sort. For a larger k it collects 2k
// candidates, and then keeps the better half. The worst one kept is the floor: SIMD code skips the
// scores below it without taking the row's lock.
#include <algorithm>
#include <atomic>
#include <limits>
#include <new>

#include "kernels/base/mutex.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kLowestKey = std::numeric_limits<int64_t>::min();
constexpr int64_t kMostKeptSorted = 16;

int64_t SkipBelow(const int64_t* lanes, int64_t count, int64_t floor) {
  return std::find_if(lanes, lanes + count, [floor](int64_t lane) { return lane >= floor; }) -
         lanes;
}

int64_t SkipBelow(const float* lanes, int64_t count, int64_t floor) {
  if (floor == kLowestKey || count < 16) return 0;
  // No number compares below NaN, though all rank below it, so infinity stands in for that floor.
  const float bound = Ranked{floor, 0}.real();
  return simd::SkipBelow(lanes, count, std::isnan(bound) ? INFINITY : bound);
}

// The candidates of one row, whose entries follow it in memory. Several tiles may offer to it.
struct Row {
  Mutex mutex;
  // The floor is the k-th best so far. Its key changes only under the lock, but is read without.
  std::atomic<int64_t> floor_key = kLowestKey;
  int64_t floor_place ABSL_GUARDED_BY(mutex) = std::numeric_limits<int64_t>::max();
  int64_t count ABSL_GUARDED_BY(mutex) = 0;

  Ranked* entries() { return reinterpret_cast<Ranked*>(this + 1); }

  // Returns whether entry `k` - 1 is now the worst of the best `k`. `entry` is above the floor.
  bool Add(const Ranked& entry, int64_t k) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Ranked* best = entries();
    if (k <= kMostKeptSorted) {
      count = std::min(count + 1, k);
      Ranked* place = best + count - 1;
      for (; place > best && entry < place[-1]; --place) *place = place[-1];
      *place = entry;
      return count == k;
    }
    best[count++] = entry;
    if (count < 2 * k) return false;
    std::nth_element(best, best + k - 1, best + count);
    count = k;
    return true;
  }
};

class RunningRanking final : public Ranking {
 public:
  RunningRanking(const StepContext& context, const TopKStep& top_k)
      : Ranking(context, top_k),
        row_bytes_(
            static_cast<int64_t>(sizeof(Row) + std::min(2 * k(), length()) * sizeof(Ranked))) {}

  int64_t workspace_row_bytes() const override { return row_bytes_; }
  int closing_passes() const override { return 1; }
  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect ranks = Cut(share)[tile];
    if (pass == 0) {
      for (int64_t row = 0; row < ranks.rows; ++row) new (&RowOf(share, ranks.row + row)) Row;
      return absl::OkStatus();
    }
    return Store(share, ranks, [&](int64_t index) {
      Row& row = RowOf(share, index);
      row.mutex.AssumeHeld();  // all offers have ended
      if (k() > kMostKeptSorted) std::sort(row.entries(), row.entries() + row.count);
      return row.entries();
    });
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    ForEachRow(block, lanes, [&](int64_t row, const auto* elements) {
      OfferRow(RowOf(share, row), elements, block.column, block.columns);
    });
  }

 private:
  Grid Cut(const Share& share) const {
    return {{share.begin, share.rows(), 0, k()}, DivideUp(4096, k()), k()};
  }

  Row& RowOf(const Share& share, int64_t row) const {
    return *reinterpret_cast<Row*>(share.workspace + (row - share.begin) * row_bytes_);
  }

  template <typename T>
  void OfferRow(Row& row, const T* lanes, int64_t first_column, int64_t count) const {
    int64_t i = SkipBelow(lanes, count, row.floor_key.load(std::memory_order_relaxed));
    if (i == count) return;
    if (count == length()) {
      row.mutex.AssumeHeld();  // no other tile has a part of this row
      return AddCandidates(row, lanes, first_column, i, count);
    }
    const MutexLock lock(row.mutex);
    AddCandidates(row, lanes, first_column, i, count);
  }

  // Adds those of lanes `i` to `count` that beat the floor.
  template <typename T>
  void AddCandidates(Row& row, const T* lanes, int64_t first_column, int64_t i, int64_t count) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(row.mutex) {
    Ranked floor{row.floor_key.load(std::memory_order_relaxed), row.floor_place};
    while (i < count) {
      const Ranked entry = Ranked::Of(lanes[i], first_column + i);
      ++i;
      if (entry < floor) {
        if (row.Add(entry, k())) floor = row.entries()[k() - 1];
      } else if (entry.key < floor.key) {
        i += SkipBelow(lanes + i, count - i, floor.key);
      }
    }
    row.floor_key.store(floor.key, std::memory_order_relaxed);
    row.floor_place = floor.place;
  }

  int64_t row_bytes_;
};

}  // namespace

std::unique_ptr<Ranking> MakeRunningRanking(const StepContext& context, const TopKStep& top_k) {
  return std::make_unique<RunningRanking>(context, top_k);
}

}  // namespace halfpipe::cpu
