// An argmax needs no candidates: each block gives one key for each of its rows, and a row keeps the
// lowest.
#include <algorithm>
#include <array>
#include <atomic>

#include "kernels/cpu/rank/ranking.h"
#include "kernels/simd/rank/select.h"

namespace halfpipe::cpu {
namespace {

class BestRanking final : public Ranking {
 public:
  explicit BestRanking(const Ranks& ranks)
      : ranks_(ranks), decode_(simd::FindSelectKernels<simd::FloatKeys>().decode) {}

  int64_t workspace_row_bytes() const override { return kBytes<Key>; }

  double seconds() const override {
    constexpr double kSecondsPerRow = 6e-9;
    constexpr double kSecondsPerScore = 4e-11;
    return static_cast<double>(ranks_.rows()) *
           (kSecondsPerRow + kSecondsPerScore * static_cast<double>(ranks_.length()));
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const Rect area = Cut(share)[tile];
    Key* const best = BestOf(share, area.row);
    if (pass == 0) {
      std::fill_n(best, area.rows, simd::FloatKeys::Last());
      return absl::OkStatus();
    }
    return ranks_.Store(share, area, [&](void* scores, int64_t* columns) {
      decode_(best, area.rows, static_cast<float*>(scores), columns);
    });
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    Key* const best = BestOf(share, block.row);
    const auto find = [&](int64_t row, int64_t rows, Key* keys) {
      simd::FindBestKeys(reinterpret_cast<const float*>(lanes.Row(row)),
                         lanes.pitch / kBytes<float>, rows, block.columns, block.column, keys);
    };
    if (block.columns == ranks_.length()) return find(0, block.rows, best);
    // Other tiles may be offering other columns of these rows.
    std::array<Key, 64> keys;
    for (int64_t row = 0; row < block.rows; row += std::ssize(keys)) {
      const int64_t rows = std::min(std::ssize(keys), block.rows - row);
      find(row, rows, keys.data());
      for (int64_t i = 0; i < rows; ++i) {
        const std::atomic_ref<Key> held(best[row + i]);
        Key seen = held.load(std::memory_order_relaxed);
        while (keys[i] < seen && !held.compare_exchange_weak(seen, keys[i])) continue;
      }
    }
  }

 private:
  using Key = simd::FloatKeys::Key;

  static Grid Cut(const Share& share) { return {{share.begin, share.rows(), 0, 1}, 32 << 10, 1}; }
  static Key* BestOf(const Share& share, int64_t row) {
    return reinterpret_cast<Key*>(share.workspace) + (row - share.begin);
  }

  const Ranks ranks_;
  const decltype(simd::SelectKernels<simd::FloatKeys>::decode) decode_;
};

}  // namespace

std::unique_ptr<Ranking> MakeBestRanking(const Ranks& ranks) {
  return std::make_unique<BestRanking>(ranks);
}

}  // namespace halfpipe::cpu
