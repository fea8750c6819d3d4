// Sums into wide rows of floats, as k-means and the gradient of an embedding make them. A counting
// sort lists each row's updates in order. Each update is then read once, each row is written once,
// and tiles take equal parts of the list, however skewed the ids are.
//
// A row's updates are added in chains of kUpdatesInChain, in f32. A row with one chain takes its
// sum at once. Other chains leave theirs in the workspace, to be added in order, in f64.
#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <string>

#include "kernels/cpu/scatter/algorithms.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kUpdatesInChain = 256;

class SortingScatter final : public Kernel {
 public:
  explicit SortingScatter(const ScatterOperands& operands)
      : operands_(operands),
        id_rounds_(operands.Rounds(1)),
        row_stretches_{{0, 1, 0, operands.height() + 1}, 1, 1 << 19},
        windows_(operands.count() > kUpdatesInChain ? DivideUp(operands.count(), kUpdatesInChain)
                                                    : 0),
        rounds_{1, id_rounds_.size(),   row_stretches_.size(), id_rounds_.size(),
                1, windows_ > 0 ? 1 : 0},
        load_(simd::FindLoadKernel(operands.updates().dtype())),
        add_update_(FindAdd(DType::kF32, operands.updates().dtype())),
        add_to_table_(FindAdd(operands.dtype(), DType::kF32)) {}

  Needs needs() const override {
    const int64_t update_bytes = operands_.width() * SizeOf(operands_.updates().dtype());
    return {.passes = static_cast<int>(std::reduce(rounds_.begin(), rounds_.end())),
            .workspace_row_bytes = list_bytes() + 2 * windows_ * operands_.width() * kBytes<float>,
            .seconds = 2 * operands_.SecondsToVisit(kBytes<int64_t>) +
                       operands_.SecondsToVisit(update_bytes)};
  }
  std::string algorithm() const override { return "sorted by row"; }
  int64_t footprint_bytes() const override { return kBytes<SortingScatter>; }

  int64_t TileCount(const Share& share, int pass) const override {
    switch (static_cast<Phase>(PhaseRoundOf(rounds_, pass).phase)) {
      case Phase::kClear:
        return row_stretches_.size();
      case Phase::kCount:
      case Phase::kPlace:
        return operands_.OwnerCount(share, kBytes<int64_t>);
      case Phase::kScan:
        return 1;
      case Phase::kSumChains:
        return ChainTiles(share).size();
      case Phase::kJoinChains:
        return WindowTiles().size();
    }
    HP_UNREACHABLE();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const auto [phase, round] = PhaseRoundOf(rounds_, pass);
    const Lists lists = ListsOf(share);
    const auto for_each_id = [&](auto visit) {
      return operands_.ForEachId(share, id_rounds_[round],
                                 operands_.RowsOf(tile, TileCount(share, pass)), visit);
    };
    switch (static_cast<Phase>(phase)) {
      case Phase::kClear:
        std::fill_n(lists.ends + row_stretches_[tile].column, row_stretches_[tile].columns, 0);
        break;
      case Phase::kCount:
        return for_each_id([lists](int64_t row, int64_t /*position*/) { ++lists.ends[row + 1]; });
      case Phase::kScan: {
        const Rect rows = row_stretches_[round];
        int64_t* const first = lists.ends + std::max<int64_t>(rows.column - 1, 0);
        std::partial_sum(first, lists.ends + rows.column + rows.columns, first);
        break;
      }
      case Phase::kPlace:
        return for_each_id([lists](int64_t row, int64_t position) {
          lists.positions[lists.ends[row]++] = position;
        });
      case Phase::kSumChains:
        SumChains(share, lists, ChainTiles(share)[tile]);
        break;
      case Phase::kJoinChains:
        JoinChains(share, lists, WindowTiles()[tile]);
        break;
    }
    return absl::OkStatus();
  }

 private:
  enum class Phase : uint8_t { kClear, kCount, kScan, kPlace, kSumChains, kJoinChains };

  // The workspace. A place is an index into `positions`.
  struct Lists {
    int64_t* ends;       // where each row's places end; before kPlace, where they begin
    int64_t* positions;  // of the updates, by row
    float* chain_sums;
  };
  // A row that has updates, and their places.
  struct Row {
    int64_t index;
    int64_t begin;
    int64_t end;
  };

  // In place in the first operand.
  static simd::LaneKernel FindAdd(DType to, DType from) {
    return simd::FindOpKernel(Op::kAdd, simd::FormOf(to), {simd::FormOf(to), simd::FormOf(from)});
  }

  int64_t list_bytes() const {
    return RoundUp((operands_.height() + 1 + operands_.count()) * kBytes<int64_t>, kCacheLineBytes);
  }

  Lists ListsOf(const Share& share) const {
    auto* const ends = reinterpret_cast<int64_t*>(share.workspace);
    return {ends, ends + operands_.height() + 1,
            reinterpret_cast<float*>(share.workspace + list_bytes())};
  }

  // The row is `least` or a later one.
  Row RowAt(const Lists& lists, int64_t place, int64_t least) const {
    const int64_t* end = lists.ends + least;
    const int64_t* const last = lists.ends + operands_.height();
    // A galloping search, since the row is mostly near.
    int64_t step = 1;
    for (; step < last - end && end[step - 1] <= place; step *= 2) end += step;
    end = std::upper_bound(end, end + std::min(step, last - end), place);
    return {end - lists.ends, end == lists.ends ? 0 : end[-1], *end};
  }

  // In a window of kUpdatesInChain places, at most two chains start whose rows have several: the
  // first of a row, and one other.
  float* SumOfChain(const Lists& lists, const Row& row, int64_t start) const {
    const int64_t slot = start / kUpdatesInChain * 2 + (start == row.begin ? 1 : 0);
    return lists.chain_sums + slot * operands_.width();
  }

  Grid ChainTiles(const Share& share) const {
    constexpr int64_t kMostElements = 1 << 19;
    const int64_t columns = EvenPart(operands_.width(), kScatterBlock, kCacheLineBytes);
    const int64_t per_worker =
        DivideUp(operands_.count(), share.workers == 1 ? 1 : 4 * share.workers);
    return {{0, operands_.count(), 0, operands_.width()},
            std::min(per_worker, kMostElements / columns),
            columns};
  }

  // One row may have a chain in every window, so with many windows a tile takes few columns.
  Grid WindowTiles() const {
    constexpr int64_t kMostElements = 1 << 20;
    const int64_t columns = std::clamp<int64_t>(kMostElements / windows_, 8, kScatterBlock);
    return {{0, windows_, 0, operands_.width()}, kMostElements / 16 / columns, columns};
  }

  // Sums the chains that start at the places of `area`.
  void SumChains(const Share& share, const Lists& lists, const Rect& area) const {
    const int64_t end = area.row + area.rows;
    std::byte* const table = operands_.Table(share) + area.column * SizeOf(operands_.dtype());
    alignas(kCacheLineBytes) std::array<float, kScatterBlock> sums;
    for (Row row{-1, 0, area.row}; row.end < end;) {
      row = RowAt(lists, row.end, row.index + 1);
      const int64_t skipped = RoundUp(std::max<int64_t>(area.row - row.begin, 0), kUpdatesInChain);
      for (int64_t start = row.begin + skipped; start < std::min(row.end, end);
           start += kUpdatesInChain) {
        const Rect chain{start, std::min(kUpdatesInChain, row.end - start), area.column,
                         area.columns};
        if (row.end - row.begin > kUpdatesInChain) {
          SumChain(share, lists, chain, SumOfChain(lists, row, start) + area.column);
          continue;
        }
        SumChain(share, lists, chain, sums.data());
        std::byte* const target = table + row.index * operands_.width() * SizeOf(operands_.dtype());
        add_to_table_(target, target, sums.data(), nullptr, area.columns);
      }
    }
  }

  void SumChain(const Share& share, const Lists& lists, const Rect& chain, float* sums) const {
    const StridedOperand& updates = operands_.updates();
    StridedOperand::Room room;
    const auto read = [&](int64_t position) {
      return updates.Read(share, {position, 1, chain.column, chain.columns}, updates.dtype(), room);
    };
    const auto add = [&](int64_t place, const std::byte* update) {
      if (place == chain.row) return load_(sums, update, nullptr, nullptr, chain.columns);
      add_update_(sums, sums, update, nullptr, chain.columns);
    };
    const int64_t end = chain.row + chain.rows;
    if (!updates.IsInPlace(share, updates.dtype())) {
      for (int64_t place = chain.row; place < end; ++place) {
        add(place, read(lists.positions[place]).data);
      }
      return;
    }
    // The hardware cannot foresee which update comes next.
    constexpr int64_t kBytesAhead = 4 << 10;
    const Strip all = read(0);
    const int64_t bytes = chain.columns * SizeOf(updates.dtype());
    const int64_t ahead = std::min<int64_t>(DivideUp(kBytesAhead, bytes), 32);
    const int64_t last = operands_.count() - 1;
    for (int64_t place = chain.row; place < end; ++place) {
      const std::byte* const later = all.Row(lists.positions[std::min(place + ahead, last)]);
      for (int64_t line = 0; line < bytes; line += kCacheLineBytes)
        __builtin_prefetch(later + line);
      add(place, all.Row(lists.positions[place]));
    }
  }

  // Finishes the rows with several chains that begin in the windows of `area`.
  void JoinChains(const Share& share, const Lists& lists, const Rect& area) const {
    std::array<double, kScatterBlock> total;
    Row row{};
    for (int64_t window = area.row; window < area.row + area.rows; ++window) {
      const int64_t first = window * kUpdatesInChain;
      // Such a row is longer than a window, and so has its last place.
      row = RowAt(lists, std::min(first + kUpdatesInChain, operands_.count()) - 1, row.index);
      if (row.begin < first || row.end - row.begin <= kUpdatesInChain) continue;
      std::fill_n(total.begin(), area.columns, -0.0);
      for (int64_t start = row.begin; start < row.end; start += kUpdatesInChain) {
        const float* const sums = SumOfChain(lists, row, start) + area.column;
        for (int64_t i = 0; i < area.columns; ++i) total[i] += sums[i];
      }
      operands_.AddToTable(operands_.Table(share), row.index * operands_.width() + area.column,
                           total.data(), area.columns);
    }
  }

  const ScatterOperands& operands_;
  const Grid id_rounds_;
  const Grid row_stretches_;
  const int64_t windows_;  // 0 if no row can have several chains
  const std::array<int64_t, 6> rounds_;
  const simd::LaneKernel load_;
  const simd::LaneKernel add_update_;
  const simd::LaneKernel add_to_table_;
};

}  // namespace

std::unique_ptr<Kernel> MakeSortingScatter(const ScatterOperands& operands) {
  return std::make_unique<SortingScatter>(operands);
}

}  // namespace halfpipe::cpu
