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
struct Maximum : Reduction<float, bodies::Maximum> {
  static HP_DEVICE float Identity() { return bodies::FromBits(0xff800000U); }
};
struct Minimum : Reduction<float, bodies::Minimum> {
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

// The threads that share a row, or one segment of a long row. Teams past the last row have no
// elements, but still take part in their block's barriers and warp shuffles.
struct Team {
  HP_DEVICE explicit Team(const Header& launch)
      : header(launch),
        size(static_cast<int>(launch.team_size)),
        member(ThreadInBlock() & (size - 1)),
        split(launch.segments > 1),
        row(split ? BlockInGrid() / launch.segments
                  : BlockInGrid() * (kBlockThreads / size) + ThreadInBlock() / size),
        segment(split ? BlockInGrid() - row * launch.segments : 0) {}

  HP_DEVICE bool Runs(int pass) const { return !split || pass == header.pass; }
  HP_DEVICE bool StopsAfter(int pass) const { return split && pass == header.pass; }
  // True for one thread of each row.
  HP_DEVICE bool Leads() const { return member == 0 && segment == 0; }

  // The row's first element.
  template <int kRank, int kRowRank>
  HP_DEVICE Spot<kRank, 1> Start(const Word* sizes) const {
    Spot<kRank, 1> start{};
    start.template Place<0, kRank - kRowRank>(sizes, row);
    start.count = row < header.items ? 1 : 0;
    return start;
  }

  const Header& header;
  const int size;
  const int member;
  const bool split;
  const Word row;
  const Word segment;
};

// Visits this thread's share of a row. Groups are dealt round-robin to the team's members. A walk
// of width 1 visits the same elements in the same order as one of whole groups.
template <int kRank, int kRowRank, int kWidth>
class RowWalk : public Spot<kRank, kWidth> {
  static_assert(kRowRank == 1 || kWidth == 1, "a group must lie along one axis");

 public:
  HP_DEVICE RowWalk(const Team& team, const Word* sizes, const Spot<kRank, 1>& start)
      : sizes_(sizes), skip_((team.size - 1) * kGroup) {
    HP_UNROLL
    for (int axis = 0; axis < kRank; ++axis) this->index[axis] = start.index[axis];
    const Word begin = team.segment * team.header.segment_length;
    const Word end = begin + team.header.segment_length;
    position_ = begin + Word{team.member} * kGroup;
    end_ = end < team.header.row_length ? end : team.header.row_length;
    if (start.count == 0) end_ = 0;
  }

  HP_DEVICE bool Next() {
    if (position_ >= end_) return false;
    this->template Place<kRank - kRowRank, kRank>(sizes_, position_);
    this->count = end_ - position_ < kWidth ? static_cast<int>(end_ - position_) : kWidth;
    position_ += kWidth;
    if (position_ % kGroup == 0) position_ += skip_;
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

template <typename Reduction>
class Reducer {
  using Lane = typename Reduction::Lane;

 public:
  // `number` identifies this reduction among those of the tape, and `pass` is the pass that feeds
  // it.
  HP_DEVICE Reducer(int pass, int number) : pass_(pass), number_(number) {}

  template <int kRank, int kRowRank, int kWidth, typename Values>
  HP_DEVICE void Feed(const RowWalk<kRank, kRowRank, kWidth>& at, const Values& values) {
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < at.count) block_ = Reduction::Combine(block_, values[i]);
    }
    if (at.EndsBlock()) {
      total_ = Reduction::Combine(total_, block_);
      block_ = Reduction::Identity();
    }
  }

  // Every thread of the block must call this. For a split row, the launch that feeds the reduction
  // gets only its segment's result, and stores that. Later launches combine the stored results.
  HP_DEVICE Lanes<Lane, 1> Finish(const Team& team) const {
    Lane value = Reduction::Combine(total_, block_);
    if (!team.Runs(pass_)) {
      for (Word segment = team.member; segment < team.header.segments; segment += team.size) {
        value = Reduction::Combine(value, Partial(team, segment));
      }
    }
    value = CombineTeam(team, value);
    if (team.StopsAfter(pass_) && team.member == 0) Partial(team, team.segment) = value;
    return {{value}};
  }

 private:
  HP_DEVICE Lane& Partial(const Team& team, Word segment) const {
    const Header& header = team.header;
    const Word index = (number_ * header.items + team.row) * header.segments + segment;
    return Global<Lane>(header.partials + index * Word{sizeof(Word)});
  }

  // Every member combines the same operands in the same order, so all get the same bits.
  static HP_DEVICE Lane CombineTeam(const Team& team, Lane value) {
    for (int mask = 1; mask < team.size && mask < kWarpThreads; mask *= 2) {
      const Lane other = Exchange(value, mask);
      const bool upper = (team.member & mask) != 0;
      value = Reduction::Combine(upper ? other : value, upper ? value : other);
    }
    if (team.size <= kWarpThreads) return value;

    HP_SHARED Lane of_warp[kBlockThreads / kWarpThreads];
    if (ThreadInBlock() % kWarpThreads == 0) of_warp[ThreadInBlock() / kWarpThreads] = value;
    SyncBlock();
    const int first = (ThreadInBlock() - team.member) / kWarpThreads;
    value = of_warp[first];
    for (int warp = 1; warp < team.size / kWarpThreads; ++warp) {
      value = Reduction::Combine(value, of_warp[first + warp]);
    }
    // The next reduction reuses the shared array, so all reads of it must finish first.
    SyncBlock();
    return value;
  }

  int pass_;
  int number_;
  Lane block_ = Reduction::Identity();
  Lane total_ = Reduction::Identity();
};

}  // namespace halfpipe::kernel
