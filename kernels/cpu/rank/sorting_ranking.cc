// The order of a top-k is that of a stable sort, backwards, if the row is first reversed. So the
// scores are collected from right to left, and the last merge produces only its last k results.
#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/rank/merge_sort.h"
#include "kernels/cpu/rank/ranking.h"

namespace halfpipe::cpu {
namespace {

template <typename Score>
class SortingRanking final : public Ranking {
 public:
  explicit SortingRanking(const Ranks& ranks)
      : ranks_(ranks), sort_(ranks.length(), /*keeps_positions=*/true) {
    HP_DCHECK(sort_.merges() > 0);
  }

  int64_t workspace_row_bytes() const override { return sort_.workspace_bytes(); }
  int closing_passes() const override { return 1 + sort_.merges(); }

  double seconds() const override {
    return SortSecondsPerElement(ranks_.length(), /*has_wide_keys=*/true) *
           static_cast<double>(ranks_.rows() * ranks_.length());
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? 1 : Cut(share, pass).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 0) return absl::OkStatus();
    const Rect segment = Cut(share, pass)[tile];
    if (pass == closing_passes()) return StoreRanks(share, segment);
    std::byte* workspace = WorkspaceOf(share, segment.row);
    const simd::Sorted<Score> sorted = sort_.RunsAfter(pass - 1, workspace, segment.column);
    if (pass > 1) return sort_.Merge(pass - 1, workspace, segment.column, segment.columns, sorted);
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(Score * scores, scratch.Get<Score>(segment.columns));
    std::copy_n(sorted.values, segment.columns, scores);
    return SortInCache(scores, 1, segment.columns, segment.column, sorted);
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    const int64_t reversed = ranks_.length() - block.column - block.columns;
    for (int64_t row = 0; row < block.rows; ++row) {
      const auto* scores = reinterpret_cast<const Score*>(lanes.Row(row));
      std::reverse_copy(scores, scores + block.columns,
                        sort_.RunsAfter(0, WorkspaceOf(share, block.row + row), reversed).values);
    }
  }

 private:
  Grid Cut(const Share& share, int pass) const {
    return {{share.begin, share.rows(), 0, pass == closing_passes() ? ranks_.k() : ranks_.length()},
            1,
            sort_.segment_length()};
  }

  std::byte* WorkspaceOf(const Share& share, int64_t row) const {
    return share.workspace + (row - share.begin) * sort_.workspace_bytes();
  }

  absl::Status StoreRanks(const Share& share, const Rect& segment) const {
    const int64_t count = segment.columns;
    absl::Status merged;
    HP_RETURN_IF_ERROR(ranks_.Store(share, segment, [&](void* lanes, int64_t* columns) {
      auto* scores = static_cast<Score*>(lanes);
      merged = sort_.Merge(sort_.merges(), WorkspaceOf(share, segment.row),
                           ranks_.length() - segment.column - count, count, {scores, columns});
      if (!merged.ok()) return;
      std::reverse(scores, scores + count);
      std::reverse(columns, columns + count);
      for (int64_t i = 0; i < count; ++i) columns[i] = ranks_.length() - 1 - columns[i];
    }));
    return merged;
  }

  const Ranks ranks_;
  const MergeSort<Score> sort_;
};

}  // namespace

std::unique_ptr<Ranking> MakeSortingRanking(const Ranks& ranks) {
  if (ranks.are_integers()) return std::make_unique<SortingRanking<int64_t>>(ranks);
  return std::make_unique<SortingRanking<float>>(ranks);
}

}  // namespace halfpipe::cpu
