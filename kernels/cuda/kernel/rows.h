// Reductions along rows. The order in which a row's elements are combined depends only on its
// length, so its result does not depend on the other rows.
#pragma once

#include "kernels/cuda/kernel/lanes.h"

namespace halfpipe::kernel {

// One for each operation that can reduce, under the operation's name.
namespace reductions {

template <typename T, T (*kBody)(T, T)>
struct Reduction {
  using Lane = T;
  static HP_DEVICE T Combine(T a, T b) { return kBody(a, b); }
};

struct Add : Reduction<float, bodies::Add> {
  static HP_DEVICE float Identity() { return 0.0F; }
};
// From sm_80 on, one instruction does the work of each of these two bodies.
struct Maximum : Reduction<float, bodies::Maximum> {
#if __CUDA_ARCH__ >= 800
  static HP_DEVICE float Combine(float a, float b) { return MaximumOrNan(a, b); }
#endif
  static HP_DEVICE float Identity() { return bodies::FromBits(0xff800000U); }
};
struct Minimum : Reduction<float, bodies::Minimum> {
#if __CUDA_ARCH__ >= 800
  static HP_DEVICE float Combine(float a, float b) { return MinimumOrNan(a, b); }
#endif
  static HP_DEVICE float Identity() { return bodies::FromBits(0x7f800000U); }
};
struct IntAdd : Reduction<Word, bodies::IntAdd> {
  static HP_DEVICE Word Identity() { return 0; }
};
struct IntMaximum : Reduction<Word, bodies::IntMaximum> {
  static HP_DEVICE Word Identity() { return -0x7fffffffffffffffLL - 1; }
};
struct IntMinimum : Reduction<Word, bodies::IntMinimum> {
  static HP_DEVICE Word Identity() { return 0x7fffffffffffffffLL; }
};

}  // namespace reductions

// A segment of a row is dealt out to the members of a team. Each member combines its own elements
// in order. The members' results are combined pairwise within each run of 32, and those runs in
// order. RowTeam and ColumnTeam differ only in which threads do that.
//
// Threads past the last row have no elements, but still take part in their block's barriers and
// warp shuffles.
struct Team {
  // The block has 2^rows_shift rows.
  HP_DEVICE Team(const Header& launch, int rows_shift, int row_in_block, int thread_in_row,
                 bool is_split)
      : header(launch),
        thread(thread_in_row),
        split(is_split),
        part(split ? static_cast<unsigned>(BlockInGrid()) / launch.row_blocks : 0),
        row(((static_cast<int>(BlockInGrid()) - part * launch.row_blocks) << rows_shift) +
            row_in_block) {}

  HP_DEVICE bool Runs(int pass) const { return !split || pass == header.pass; }
  HP_DEVICE bool StopsAfter(int pass) const { return split && pass == header.pass; }
  // True for one thread of each row.
  HP_DEVICE bool Leads() const { return thread == 0 && part == 0 && HasRow(); }
  HP_DEVICE bool HasRow() const { return row < header.items; }
  // Where to report a bad index. A thread past the last row reports none: its reductions had no
  // elements, so an index that comes from one means nothing.
  HP_DEVICE Word fault() const { return HasRow() ? header.fault : 0; }

  // The row's first element, or the first row's if there is none. A launch has few enough rows for
  // 32-bit divisions.
  template <int kRank, int kRowRank>
  HP_DEVICE Spot<kRank, 1> Start(const Word* sizes) const {
    Spot<kRank, 1> start{};
    unsigned rest = HasRow() ? row : 0;
    HP_UNROLL
    for (int axis = kRank - kRowRank - 1; axis > 0; --axis) {
      start.index[axis] = rest % static_cast<unsigned>(sizes[axis]);
      rest /= static_cast<unsigned>(sizes[axis]);
    }
    if constexpr (kRowRank < kRank) start.index[0] = rest;
    start.count = 1;
    return start;
  }

  const Header& header;
  const int thread;  // among the block's threads that have this row
  const bool split;  // whether several blocks share the row
  const int part;    // which of them this is
  const int row;
};

// Combines a thread's value with that of its partner in a butterfly. Both get the same bits.
template <typename Reduction, typename Lane>
HP_DEVICE Lane CombinePair(Lane own, Lane other, bool is_upper) {
  return Reduction::Combine(is_upper ? other : own, is_upper ? own : other);
}

// Neighbouring threads are members of one team, which suits a row that is contiguous in memory.
struct RowTeam : Team {
  static constexpr int kMostPieces = 1;

  HP_DEVICE explicit RowTeam(const Header& launch) : RowTeam(launch, launch.segments > 1) {}
  HP_DEVICE RowTeam(const Header& launch, bool is_split)
      : Team(launch, kBlockShift - launch.team_shift, ThreadInBlock() >> launch.team_shift,
             ThreadInBlock() & ((1 << launch.team_shift) - 1), is_split) {}

  HP_DEVICE int turns() const { return 1; }
  HP_DEVICE int pieces() const { return 1; }
  HP_DEVICE int segment() const { return part; }
  HP_DEVICE int Member(int /*turn*/) const { return thread; }

  // Combines the values of the row's threads. Every thread of the block must call this.
  template <typename Reduction, typename Lane>
  HP_DEVICE Lane CombineThreads(Lane value) const {
    const int size = 1 << header.team_shift;
    HP_NO_UNROLL
    for (int mask = 1; mask < size && mask < kWarpThreads; mask *= 2) {
      value = CombinePair<Reduction>(value, Exchange(value, mask), (thread & mask) != 0);
    }
    if (size <= kWarpThreads) return value;

    HP_SHARED Lane of_warp[kBlockThreads / kWarpThreads];
    if (ThreadInBlock() % kWarpThreads == 0) of_warp[ThreadInBlock() / kWarpThreads] = value;
    SyncBlock();
    const int first = (ThreadInBlock() - thread) / kWarpThreads;
    value = of_warp[first];
    HP_NO_UNROLL
    for (int warp = 1; warp < size / kWarpThreads; ++warp) {
      value = Reduction::Combine(value, of_warp[first + warp]);
    }
    // The next reduction reuses the shared array, so all reads of it must finish first.
    SyncBlock();
    return value;
  }
};

// Visits one member's share of a row. Groups are dealt round-robin to the team's members. A walk
// of width 1 visits the same elements in the same order as one of whole groups.
template <int kRank, int kRowRank, int kWidth>
class RowWalk : public Spot<kRank, kWidth> {
  static_assert(kRowRank == 1 || kWidth == 1, "a group must lie along one axis");

 public:
  template <typename SomeTeam>
  HP_DEVICE RowWalk(const SomeTeam& team, int turn, const Word* sizes, const Spot<kRank, 1>& start)
      : sizes_(sizes), skip_((kGroup << team.header.team_shift) - kGroup) {
    HP_UNROLL
    for (int axis = 0; axis < kRank; ++axis) this->index[axis] = start.index[axis];
    const Word begin = team.segment() * team.header.segment_length;
    const Word end = begin + team.header.segment_length;
    position_ = begin + team.Member(turn) * kGroup;
    end_ = end < team.header.row_length ? end : team.header.row_length;
    if (!team.HasRow()) end_ = 0;
  }

  HP_DEVICE bool Next() {
    if (position_ >= end_) return false;
    this->template Place<kRank - kRowRank, kRank>(sizes_, position_);
    this->count = end_ - position_ < kWidth ? static_cast<int>(end_ - position_) : kWidth;
    position_ += kWidth;
    if (kWidth == kGroup || position_ % kGroup == 0) position_ += skip_;
    visited_ += kWidth;
    return true;
  }

  // Whether the thread has just finished kSumBlock elements. It sums those apart and then adds them
  // to its total, which limits rounding error.
  HP_DEVICE bool EndsBlock() const { return visited_ % kSumBlock == 0 && this->count == kWidth; }

 private:
  static constexpr unsigned kSumBlock = 16 * kGroup;

  const Word* sizes_;
  int skip_;
  unsigned visited_ = 0;
  Word position_;
  Word end_;
};

template <typename Reduction, typename SomeTeam>
class Reducer {
  using Lane = typename Reduction::Lane;

 public:
  // `number` identifies this reduction among those of the tape, and `pass` is the pass that feeds
  // it.
  HP_DEVICE Reducer(int pass, int number) : pass_(pass), number_(number) {}

  template <int kRank, int kWidth, typename Values>
  HP_DEVICE void Feed(const Spot<kRank, kWidth>& at, const Values& values) {
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < at.count) block_ = Reduction::Combine(block_, values[i]);
    }
  }

  template <int kRank, int kRowRank, int kWidth, typename Values>
  HP_DEVICE void Feed(const RowWalk<kRank, kRowRank, kWidth>& at, const Values& values) {
    Feed(static_cast<const Spot<kRank, kWidth>&>(at), values);
    if (at.EndsBlock()) {
      total_ = Reduction::Combine(total_, block_);
      block_ = Reduction::Identity();
    }
  }

  // Called when a member has been fed its last element. A thread's members are neighbours, and are
  // combined pairwise, as if each had its own thread.
  HP_DEVICE void EndTurn(int turn) {
    static_assert(kMostColumnTurns <= 4, "more would make a deeper tree");
    const Lane member = Reduction::Combine(total_, block_);
    total_ = block_ = Reduction::Identity();
    pair_ = turn % 2 == 0 ? member : Reduction::Combine(pair_, member);
    if (turn < 2) first_pair_ = pair_;
  }

  // Every thread of the block must call this. For a split row, the launch that feeds the reduction
  // gets only its block's result, and stores that. Later launches combine the stored results.
  HP_DEVICE Lanes<Lane, 1> Finish(const SomeTeam& team) {
    if (!team.Runs(pass_)) FeedPartials(team);
    const Lane value = team.template CombineThreads<Reduction>(
        team.turns() > 2 ? Reduction::Combine(first_pair_, pair_) : pair_);
    if (team.StopsAfter(pass_) && team.thread == 0 && team.HasRow()) {
      Partial(team, team.part) = value;
    }
    return {{value}};
  }

 private:
  HP_DEVICE Lane& Partial(const SomeTeam& team, int part) const {
    const Header& header = team.header;
    const Word index = (number_ * header.segments * team.pieces() + part) * header.items + team.row;
    return Global<Lane>(header.partials + index * Word{sizeof(Word)});
  }

  // The segments are dealt out to the first 32 members, which every kind of team has in one block.
  HP_DEVICE void FeedPartials(const SomeTeam& team) {
    HP_NO_UNROLL
    for (int turn = 0; turn < team.turns(); ++turn) {
      const int member = team.thread * team.turns() + turn;
      const int end = member < kWarpThreads && team.HasRow() ? team.header.segments : 0;
      HP_NO_UNROLL
      for (int segment = member; segment < end; segment += kWarpThreads) {
        Lane value = Partial(team, segment * team.pieces());
        HP_UNROLL
        for (int piece = 1; piece < SomeTeam::kMostPieces; ++piece) {
          const bool exists = piece < team.pieces();
          value = Reduction::Combine(value, exists ? Partial(team, segment * team.pieces() + piece)
                                                   : Reduction::Identity());
        }
        total_ = Reduction::Combine(total_, value);
      }
      EndTurn(turn);
    }
  }

  int pass_;
  int number_;
  Lane block_ = Reduction::Identity();
  Lane total_ = Reduction::Identity();
  Lane pair_ = Reduction::Identity();
  Lane first_pair_ = Reduction::Identity();
};

}  // namespace halfpipe::kernel
