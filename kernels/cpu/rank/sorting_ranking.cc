// A parallel merge sort, in which each tile produces a fixed-size segment of a pass's output.
// Passes alternate between two copies of the row. Only the first k keys of a run are merged.
#include <algorithm>
#include <bit>
#include <span>

#include "kernels/cpu/rank/ranking.h"
#include "kernels/simd/rank/select.h"
#include "kernels/simd/rank/sort.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kSegmentLength = 1 << 16;

// How many of the first `count` keys of the merge of two sorted runs come from `a`.
template <typename Key>
int64_t ShareOfFirst(std::span<const Key> a, std::span<const Key> b, int64_t count) {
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

template <class Format>
class SortingRanking final : public Ranking {
 public:
  explicit SortingRanking(const Ranks& ranks)
      : ranks_(ranks),
        kernels_(simd::FindSelectKernels<Format>()),
        merges_(static_cast<int>(
            std::bit_width<uint64_t>(DivideUp(ranks.length(), kSegmentLength) - 1))) {}

  int64_t workspace_row_bytes() const override { return 2 * row_keys() * kBytes<Key>; }
  int closing_passes() const override { return merges_ + 2; }

  double seconds() const override {
    constexpr double kSecondsPerKey = 20e-9;
    return kSecondsPerKey * static_cast<double>(ranks_.rows() * ranks_.length());
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? 1 : Cut(share, pass).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 0) return absl::OkStatus();
    const Rect segment = Cut(share, pass)[tile];
    if (pass == closing_passes()) {
      return ranks_.Store(share, segment, [&](void* scores, int64_t* columns) {
        kernels_.decode(KeysOf(share, segment.row, merges_) + segment.column, segment.columns,
                        static_cast<Score*>(scores), columns);
      });
    }
    if (pass == 1) {
      simd::SortKeys(KeysOf(share, segment.row, 0) + segment.column, segment.columns);
    } else {
      Merge(share, segment, pass - 2);
    }
    return absl::OkStatus();
  }

  void Offer(const Share& share, const Rect& block, Strip lanes) const override {
    for (int64_t row = 0; row < block.rows; ++row) {
      const auto* scores = reinterpret_cast<const Score*>(lanes.Row(row));
      Key* keys = KeysOf(share, block.row + row, 0) + block.column;
      for (int64_t done = 0; done < block.columns; done += simd::kMostFiltered) {
        // With no floor, and a k above the count, the filter keeps every score.
        kernels_.filter(scores + done, std::min(simd::kMostFiltered, block.columns - done),
                        block.column + done, Format::Last(), ranks_.k(), keys + done);
      }
    }
  }

 private:
  using Score = typename Format::Score;
  using Key = typename Format::Key;

  int64_t row_keys() const { return simd::RoomToSort(ranks_.length()); }

  Grid Cut(const Share& share, int pass) const {
    return {{share.begin, share.rows(), 0, pass == closing_passes() ? ranks_.k() : ranks_.length()},
            1,
            kSegmentLength};
  }

  Key* KeysOf(const Share& share, int64_t row, int merges_done) const {
    return reinterpret_cast<Key*>(share.workspace) +
           (2 * (row - share.begin) + merges_done % 2) * row_keys();
  }

  void Merge(const Share& share, const Rect& segment, int merges_done) const {
    const int64_t run = kSegmentLength << merges_done;
    const int64_t begin = segment.column % (2 * run);
    const int64_t end = std::min(begin + segment.columns, ranks_.k());
    if (begin >= end) return;
    const int64_t start = segment.column - begin;
    const auto run_from = [&](int64_t column) {
      column = std::min(column, ranks_.length());
      return std::span<const Key>(KeysOf(share, segment.row, merges_done) + column,
                                  std::min({run, ranks_.length() - column, ranks_.k()}));
    };
    const std::span<const Key> a = run_from(start);
    const std::span<const Key> b = run_from(start + run);
    const int64_t a_begin = ShareOfFirst(a, b, begin);
    const int64_t a_end = ShareOfFirst(a, b, end);
    simd::MergeKeys(a.first(a_end).subspan(a_begin), b.first(end - a_end).subspan(begin - a_begin),
                    KeysOf(share, segment.row, merges_done + 1) + segment.column);
  }

  const Ranks ranks_;
  const simd::SelectKernels<Format> kernels_;
  const int merges_;
};

}  // namespace

std::unique_ptr<Ranking> MakeSortingRanking(const Ranks& ranks) {
  return MakeWithKeys<SortingRanking>(ranks);
}

}  // namespace halfpipe::cpu
