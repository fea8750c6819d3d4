// Blocks may hold parts of rows, or too few rows to fill a vector, so the scores are first
// collected in the workspace, which a band keeps in cache.
#include <cstring>

#include "kernels/cpu/rank/ranking.h"
#include "kernels/simd/rank/across_lanes.h"

namespace halfpipe::cpu {
namespace {

template <typename Score>
class ShortRowRanking final : public Ranking {
 public:
  explicit ShortRowRanking(const Ranks& ranks)
      : ranks_(ranks), kernels_(simd::FindAcrossLanesKernels<Score>()) {}

  int64_t workspace_row_bytes() const override { return ranks_.length() * kBytes<Score>; }

  double seconds() const override {
    constexpr double kSecondsPerComparison = 7e-11;
    return kSecondsPerComparison * static_cast<double>(ranks_.rows()) *
           static_cast<double>(comparisons_per_row());
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? 1 : Cut(share).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 0) return absl::OkStatus();
    const Rect area = Cut(share)[tile];
    return ranks_.Store(share, area, [&](void* best, int64_t* columns) {
      kernels_.rank_short_rows(ScoresOf(share, area.row), area.rows, ranks_.length(), ranks_.k(),
                               static_cast<Score*>(best), columns);
    });
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    const int64_t bytes = block.columns * kBytes<Score>;
    if (bytes == workspace_row_bytes() && bytes == lanes.pitch) {
      std::memcpy(ScoresOf(share, block.row), lanes.data, block.rows * bytes);
      return;
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      std::memcpy(ScoresOf(share, block.row + row) + block.column, lanes.Row(row), bytes);
    }
  }

 private:
  // Each score is compared with k others, and moving it costs about as much as four more.
  int64_t comparisons_per_row() const { return ranks_.length() * (ranks_.k() + 4); }

  Grid Cut(const Share& share) const {
    constexpr int64_t kComparisonsPerTile = 1 << 18;
    constexpr int64_t kMostLanes = 16;
    return {{share.begin, share.rows(), 0, ranks_.k()},
            EvenPart(share.rows(), kComparisonsPerTile / comparisons_per_row(), kMostLanes),
            ranks_.k()};
  }

  Score* ScoresOf(const Share& share, int64_t row) const {
    return reinterpret_cast<Score*>(share.workspace) + (row - share.begin) * ranks_.length();
  }

  const Ranks ranks_;
  const simd::AcrossLanesKernels<Score> kernels_;
};

}  // namespace

std::unique_ptr<Ranking> MakeShortRowRanking(const Ranks& ranks) {
  if (ranks.are_integers()) return std::make_unique<ShortRowRanking<int64_t>>(ranks);
  return std::make_unique<ShortRowRanking<float>>(ranks);
}

}  // namespace halfpipe::cpu
