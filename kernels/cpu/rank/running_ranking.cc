// Each row collects 2k candidates, and then prunes them to about k. The worst one kept is the
// floor: SIMD code filters out the scores below it without taking the row's lock.
#include <algorithm>
#include <array>
#include <atomic>
#include <new>

#include "kernels/base/mutex.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/simd/rank/select.h"
#include "kernels/simd/rank/sort.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// The candidates of one row, whose keys follow it in memory. Several tiles may offer to it.
template <class Format>
class alignas(kCacheLineBytes) Candidates {
 public:
  using Key = typename Format::Key;

  // Without the lock, this may pair an order with the place of a later floor. That is a floor too:
  // either the later one has the same order, or it precedes every key of this order.
  Key floor() const {
    const uint64_t order = floor_order_.load(std::memory_order_acquire);
    return Format::Join(order, floor_place_.load(std::memory_order_relaxed));
  }

  void Add(const Key* added, int64_t count, int64_t k, const simd::SelectKernels<Format>& kernels) {
    const MutexLock lock(mutex_);
    std::copy_n(added, count, keys() + count_);
    count_ += count;
    if (count_ < 2 * k) return;
    const auto pruned = kernels.prune(keys(), count_, k);
    count_ = pruned.count;
    const Key raised = std::min(pruned.floor, floor());
    floor_place_.store(Format::PlaceOf(raised), std::memory_order_relaxed);
    floor_order_.store(Format::OrderOf(raised), std::memory_order_release);
  }

  // Returns at least the best k, in order.
  const Key* Sort(int64_t k, const simd::SelectKernels<Format>& kernels) {
    mutex_.AssumeHeld();  // all offers have ended
    if (count_ > simd::MostKept(k)) count_ = kernels.prune(keys(), count_, k).count;
    simd::SortKeys(keys(), count_);
    return keys();
  }

 private:
  Key* keys() { return reinterpret_cast<Key*>(this + 1); }

  Mutex mutex_{Mutex::Waiting::kSpinFirst};
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<uint64_t> floor_order_ = Format::OrderOf(Format::Last());
  std::atomic<uint64_t> floor_place_ = Format::PlaceOf(Format::Last());
};

template <class Format>
class RunningRanking final : public Ranking {
 public:
  explicit RunningRanking(const Ranks& ranks)
      : ranks_(ranks),
        kernels_(simd::FindSelectKernels<Format>()),
        row_bytes_(kBytes<Row> + simd::RoomToSort(most_candidates()) * kBytes<Key>) {}

  int64_t workspace_row_bytes() const override { return row_bytes_; }

  double seconds() const override {
    constexpr double kSecondsPerRow = 100e-9;
    constexpr double kSecondsPerCandidate = 5e-9;
    return static_cast<double>(ranks_.rows()) *
           (kSecondsPerRow + kSecondsPerCandidate * static_cast<double>(most_candidates()));
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share)[tile];
    if (pass == 0) {
      for (int64_t row = 0; row < area.rows; ++row) new (&RowOf(share, area.row + row)) Row;
      return absl::OkStatus();
    }
    const int64_t k = ranks_.k();
    return ranks_.Store(share, area, [&](void* scores, int64_t* columns) {
      for (int64_t row = 0; row < area.rows; ++row) {
        kernels_.decode(RowOf(share, area.row + row).Sort(k, kernels_), k,
                        static_cast<Score*>(scores) + row * k, columns + row * k);
      }
    });
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    const int64_t k = ranks_.k();
    alignas(kCacheLineBytes) std::array<Key, simd::RoomToSort(simd::kMostFiltered)> keys;
    for (int64_t index = 0; index < block.rows; ++index) {
      Row& row = RowOf(share, block.row + index);
      const auto* scores = reinterpret_cast<const Score*>(lanes.Row(index));
      for (int64_t done = 0; done < block.columns; done += simd::kMostFiltered) {
        int64_t count =
            kernels_.filter(scores + done, std::min(simd::kMostFiltered, block.columns - done),
                            block.column + done, row.floor(), k, keys.data());
        if (count > 2 * k) count = kernels_.prune(keys.data(), count, k).count;
        if (count > 0) row.Add(keys.data(), count, k, kernels_);
      }
    }
  }

 private:
  using Score = typename Format::Score;
  using Key = typename Format::Key;
  using Row = Candidates<Format>;

  // A row holds fewer than 2k when Offer() adds up to 2k more.
  int64_t most_candidates() const {
    return std::min(2 * ranks_.k() + std::min(2 * ranks_.k(), simd::kMostFiltered),
                    ranks_.length());
  }

  Grid Cut(const Share& share) const {
    return {{share.begin, share.rows(), 0, ranks_.k()}, DivideUp(4096, ranks_.k()), ranks_.k()};
  }

  Row& RowOf(const Share& share, int64_t row) const {
    return *reinterpret_cast<Row*>(share.workspace + (row - share.begin) * row_bytes_);
  }

  const Ranks ranks_;
  const simd::SelectKernels<Format> kernels_;
  const int64_t row_bytes_;
};

}  // namespace

std::unique_ptr<Ranking> MakeRunningRanking(const Ranks& ranks) {
  if (ranks.are_integers()) return std::make_unique<RunningRanking<simd::IntegerKeys>>(ranks);
  if (ranks.length() > simd::FloatKeys::kMostColumns) {
    return std::make_unique<RunningRanking<simd::WideFloatKeys>>(ranks);
  }
  return std::make_unique<RunningRanking<simd::FloatKeys>>(ranks);
}

}  // namespace halfpipe::cpu
