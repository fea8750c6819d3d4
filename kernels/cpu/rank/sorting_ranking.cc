// A parallel merge sort, in which each tile produces a fixed-size segment of a pass's output.
// Passes alternate between two copies of the row.
#include <algorithm>
#include <bit>
#include <span>

#include "kernels/cpu/rank/ranking.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kSegmentLength = 1 << 14;

using Run = std::span<const Ranked>;

// How many of the first `count` entries of the merge of two sorted runs come from `a`.
int64_t ShareOfFirst(Run a, Run b, int64_t count) {
  int64_t low = std::max<int64_t>(count - std::ssize(b), 0);
  for (int64_t high = std::min<int64_t>(count, std::ssize(a)); low < high;) {
    const int64_t middle = (low + high) / 2;
    if (a[middle] < b[count - middle - 1]) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

class SortingRanking final : public Ranking {
 public:
  SortingRanking(const StepContext& context, const TopKStep& top_k)
      : Ranking(context, top_k),
        merges_(
            static_cast<int>(std::bit_width<uint64_t>(DivideUp(length(), kSegmentLength) - 1))) {}

  int64_t workspace_row_bytes() const override { return 2 * length() * int64_t{sizeof(Ranked)}; }
  int closing_passes() const override { return merges_ + 2; }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? 1 : Cut(share, pass).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 0) return absl::OkStatus();
    const Rect segment = Cut(share, pass)[tile];
    if (pass == closing_passes()) {
      return Store(share, segment, [&](int64_t row) { return Entries(share, row, merges_); });
    }
    if (pass == 1) {
      std::ranges::sort(std::span(Entries(share, segment.row, 0) + segment.column, segment.columns),
                        std::less());
    } else {
      Merge(share, segment, pass - 2);
    }
    return absl::OkStatus();
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    ForEachRow(block, lanes, [&](int64_t row, const auto* elements) {
      Ranked* entries = Entries(share, row, 0) + block.column;
      for (int64_t i = 0; i < block.columns; ++i)
        entries[i] = Ranked::Of(elements[i], block.column + i);
    });
  }

 private:
  Grid Cut(const Share& share, int pass) const {
    return {{share.begin, share.rows(), 0, pass == closing_passes() ? k() : length()},
            1,
            kSegmentLength};
  }

  Ranked* Entries(const Share& share, int64_t row, int merges_done) const {
    return reinterpret_cast<Ranked*>(share.workspace) +
           (2 * (row - share.begin) + merges_done % 2) * length();
  }

  void Merge(const Share& share, const Rect& segment, int merges_done) const {
    const int64_t run = kSegmentLength << merges_done;
    const int64_t skipped = segment.column % (2 * run);
    const int64_t start = segment.column - skipped;
    const Run both(Entries(share, segment.row, merges_done) + start,
                   std::min(2 * run, length() - start));
    const Run a = both.first(std::min<int64_t>(run, std::ssize(both)));
    const Run b = both.subspan(a.size());
    const int64_t end = skipped + segment.columns;
    const int64_t a_begin = ShareOfFirst(a, b, skipped);
    const int64_t a_end = ShareOfFirst(a, b, end);
    std::merge(a.begin() + a_begin, a.begin() + a_end, b.begin() + (skipped - a_begin),
               b.begin() + (end - a_end),
               Entries(share, segment.row, merges_done + 1) + segment.column);
  }

  int merges_;
};

}  // namespace

std::unique_ptr<Ranking> MakeSortingRanking(const StepContext& context, const TopKStep& top_k) {
  return std::make_unique<SortingRanking>(context, top_k);
}

}  // namespace halfpipe::cpu
