// Top-k by selection. A threshold rejects nearly all scores at one comparison each, and only the
// rest are sorted. Keys are distinct, so the result depends neither on how rows are cut nor on the
// order of atomics.
#pragma once

#include "kernels/cuda/kernel/selection_abi.h"
#include "kernels/cuda/kernel/tensor_core.h"

namespace halfpipe::kernel {

// An integer with the ordering of the scores. NaN ranks highest, and -0 with 0.
HP_DEVICE int RankOf(float score) {
  const unsigned bits = bodies::BitsOf(score);
  const int magnitude = static_cast<int>(bits & 0x7fffffffU);
  if (magnitude > 0x7f800000) return 0x7fffffff;
  return bits >> 31 != 0 ? -magnitude : magnitude;
}
HP_DEVICE Word RankOf(Word score) { return score; }

// A score and its index. The greater key wins, which in a tie is that of the lower index.
template <typename Rank>
struct alignas(2 * sizeof(Rank)) Key {
  static constexpr Rank kLeastRank = -(Rank{1} << (8 * sizeof(Rank) - 2)) * 2;

  unsigned inverted_index;
  Rank rank;

  static HP_DEVICE Key Of(Rank rank, int index) { return {~static_cast<unsigned>(index), rank}; }
  // No score has a lesser key than Least(), and all have a greater one than None().
  static HP_DEVICE Key Least() { return {1, kLeastRank}; }
  static HP_DEVICE Key None() { return {0, kLeastRank}; }

  HP_DEVICE int index() const { return static_cast<int>(~inverted_index); }
  HP_DEVICE bool operator<(const Key& other) const {
    if constexpr (sizeof(Rank) == sizeof(int)) {
      return Packed() < other.Packed();
    } else {
      return rank < other.rank || (rank == other.rank && inverted_index < other.inverted_index);
    }
  }
  HP_DEVICE void RaiseTo(Key other) {
    if (*this < other) *this = other;
  }

 private:
  HP_DEVICE Word Packed() const {
    return static_cast<Word>(static_cast<unsigned long long>(rank) << 32 | inverted_index);
  }
};

// Where one row's scores and results are.
template <typename Score, typename Value>
struct SelectedRow {
  using Lane = typename Score::Lane;

  HP_DEVICE SelectedRow(const SelectionArguments& launch, unsigned row)
      : arguments(launch),
        scores(launch.scores.origin),
        values(launch.values.origin),
        positions(launch.positions.origin) {
    HP_NO_UNROLL
    for (int axis = launch.leading_axes - 1; axis >= 0; --axis) {
      const unsigned rest = axis > 0 ? row / launch.sizes[axis] : 0;
      const Word index = row - rest * launch.sizes[axis];
      scores += index * launch.scores.strides[axis];
      values += index * launch.values.strides[axis];
      positions += index * launch.positions.strides[axis];
      row = rest;
    }
  }

  HP_DEVICE Word AddressOf(int column) const { return scores + column * kSize<Score>; }
  HP_DEVICE Ranked<Lane> At(int column) const {
    return {Score::Widen(Global<typename Score::Stored>(AddressOf(column))),
            arguments.first_position + column};
  }
  HP_DEVICE void Write(int rank, const Ranked<Lane>& entry) const {
    Global<typename Value::Stored>(values + rank * arguments.values.last_stride) =
        Value::Narrow(entry.score);
    Global<Word>(positions + rank * arguments.positions.last_stride) = entry.position;
  }

  const SelectionArguments& arguments;
  Word scores;
  Word values;
  Word positions;
};

// For whole rows of which each thread of a team, a warp at most, holds one group. Each round takes
// the best key that is left.
template <typename Score, typename Value>
HP_DEVICE void SelectFromShortRows(const SelectionArguments& arguments) {
  using RowKey = Key<decltype(RankOf(typename Score::Lane{}))>;
  const int size = arguments.threads;
  const int member = ThreadInBlock() & (size - 1);
  const int number =
      static_cast<int>(BlockInGrid()) * (kBlockThreads / size) + ThreadInBlock() / size;
  const bool exists = number < arguments.rows;
  const SelectedRow<Score, Value> row(arguments, exists ? number : 0);

  const int first = member * kGroup;
  const int count = arguments.columns - first < kGroup ? arguments.columns - first : kGroup;
  const auto group = Read<Score, kGroup>(row.AddressOf(first), 1, count);
  RowKey left[kGroup];
  HP_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    left[i] = i < count ? RowKey::Of(RankOf(group[i]), first + i) : RowKey::None();
  }

  // Members keep a winner each, and write them together.
  int kept = 0;
  HP_NO_UNROLL
  for (int rank = 0; rank < arguments.k; ++rank) {
    RowKey best = left[0];
    HP_UNROLL
    for (int i = 1; i < kGroup; ++i) best.RaiseTo(left[i]);
    HP_NO_UNROLL
    for (int mask = 1; mask < size; mask *= 2) {
      best.RaiseTo({Exchange(best.inverted_index, mask), Exchange(best.rank, mask)});
    }
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      if (best.index() == first + i) left[i] = RowKey::None();
    }
    const int keeper = rank & (size - 1);
    if (member == keeper) kept = best.index();
    if ((keeper == size - 1 || rank == arguments.k - 1) && member <= keeper && exists) {
      row.Write(rank - keeper + member, row.At(kept));
    }
  }
}

// One block selects from a row, a segment of one, or its finalists.
//
// Each thread first finds the maximum of its own keys. If k threads have a key of at least x, so
// does the result, which makes the k-th greatest maximum a threshold. Threads take interleaved
// keys, so few more than k pass it, in sorted input too. Those are read again and sorted.
template <typename Score, typename Value>
class BlockSelection {
  using Lane = typename Score::Lane;
  using RowKey = Key<decltype(RankOf(Lane{}))>;

 public:
  HP_DEVICE explicit BlockSelection(const SelectionArguments& arguments)
      : arguments_(arguments),
        thread_(ThreadInBlock()),
        blocks_per_row_(arguments.stage == kSegments ? arguments.segments : 1),
        number_(static_cast<unsigned>(BlockInGrid()) / blocks_per_row_),
        segment_(static_cast<int>(BlockInGrid()) - number_ * blocks_per_row_),
        row_(arguments, number_) {}

  HP_DEVICE void Run() const {
    const int k = arguments_.k;
    RowKey threshold = arguments_.carried == k ? CarriedKey(k - 1) : RowKey::Least();
    if (thread_ == 0) Contenders() = Gathered() = 0;
    RowKey best = RowKey::None();
    ForEachKey([&](RowKey key) { best.RaiseTo(key); });
    Slot(thread_) = best;
    SyncBlock();
    if (!(best < threshold)) AddAtomically(Contenders(), 1);
    SyncBlock();

    const int contenders = Contenders();
    const bool fills_carry = arguments_.stage != kSegments && arguments_.is_last == 0;
    if (contenders == 0 && fills_carry) return;
    if (contenders >= k) threshold.RaiseTo(KthMaximum());

    // If more keys pass than fit, the k-th of those that did fit is a higher threshold. It rejects
    // at least half a buffer more, so this ends.
    int count = 0;
    for (;;) {
      count = Gather(best, threshold);
      Sort(count < arguments_.capacity ? count : arguments_.capacity);
      if (count <= arguments_.capacity) break;
      threshold = Slot(k - 1);
      if (thread_ == 0) Gathered() = 0;
      SyncBlock();
    }
    if (arguments_.stage == kSegments) {
      WriteFinalists(count);
    } else {
      WriteResult(count < k ? count : k);
    }
  }

 private:
  // Carried entries come before the chunk in the row, and in the order of their positions where
  // they tie. So their ranks serve as their indices, and those of the columns start here.
  static constexpr int kFirstColumnIndex = kMostSelectionThreads;

  static HP_DEVICE int& Contenders() { return Shared<int>(DynamicShared()); }
  static HP_DEVICE int& Gathered() { return Shared<int>(DynamicShared() + sizeof(int)); }
  static HP_DEVICE RowKey& Slot(int index) {
    return Shared<RowKey>(DynamicShared() + kSelectionCounterBytes + index * sizeof(RowKey));
  }
  HP_DEVICE Ranked<Lane>& Carry(int rank) const {
    return Global<Ranked<Lane>>(arguments_.carry +
                                (Word{number_} * arguments_.k + rank) * sizeof(Ranked<Lane>));
  }
  HP_DEVICE RowKey CarriedKey(int rank) const {
    return RowKey::Of(RankOf(Carry(rank).score), rank);
  }
  HP_DEVICE RowKey& Finalist(int index) const {
    const Word first = Word{number_} * arguments_.k * arguments_.pitch;
    return Global<RowKey>(arguments_.finalists + (first + index) * sizeof(RowKey));
  }

  // Visits this thread's keys, and perhaps some None(). Several loads are in flight at once.
  template <typename Visit>
  HP_DEVICE void ForEachKey(const Visit& visit) const {
    if (arguments_.stage == kFinalists) {
      ForEachFinalist(visit);
    } else {
      ForEachScore(visit);
    }
  }

  template <typename Visit>
  HP_DEVICE void ForEachFinalist(const Visit& visit) const {
    constexpr int kInFlight = 4;
    const int count = arguments_.k * arguments_.pitch;
    HP_NO_UNROLL
    for (int first = thread_; first < count; first += kInFlight * arguments_.threads) {
      RowKey keys[kInFlight];
      HP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i * arguments_.threads;
        keys[i] = RowKey::None();
        if (index < count) keys[i] = Finalist(index);
      }
      HP_UNROLL
      for (int i = 0; i < kInFlight; ++i) visit(keys[i]);
    }
  }

  template <typename Visit>
  HP_DEVICE void ForEachScore(const Visit& visit) const {
    using Group = Packet<Score, kGroup>;
    const auto least = [](int a, int b) { return a < b ? a : b; };
    const auto visit_score = [&](Lane score, int column) {
      visit(RowKey::Of(RankOf(score), kFirstColumnIndex + column));
    };
    const int begin = least(segment_ * arguments_.segment_length, arguments_.columns);
    const int end = least(begin + arguments_.segment_length, arguments_.columns);
    const int to_alignment = static_cast<int>(-row_.AddressOf(begin) & (alignof(Group) - 1));
    const int aligned_begin = least(begin + to_alignment / static_cast<int>(kSize<Score>), end);
    const int aligned_end = end - (end - aligned_begin) % kGroup;

    const int stride = arguments_.threads * kGroup;
    HP_NO_UNROLL
    for (int column = aligned_begin + thread_ * kGroup; column < aligned_end;
         column += 2 * stride) {
      const bool has_second = column + stride < aligned_end;
      const Group first = Global<Group>(row_.AddressOf(column));
      Group second = {};
      if (has_second) second = Global<Group>(row_.AddressOf(column + stride));
      HP_UNROLL
      for (int i = 0; i < kGroup; ++i) visit_score(first[i], column + i);
      if (!has_second) break;
      HP_UNROLL
      for (int i = 0; i < kGroup; ++i) visit_score(second[i], column + stride + i);
    }
    // Less than a group is left at each end.
    const int column = thread_ < kGroup ? begin + thread_ : aligned_end + thread_ - kGroup;
    if (column < (thread_ < kGroup ? aligned_begin : end)) {
      visit_score(row_.At(column).score, column);
    }
  }

  // The slots hold the threads' maxima. They are first merged into fewer, which are quicker to
  // sort.
  HP_DEVICE RowKey KthMaximum() const {
    HP_NO_UNROLL
    for (int half = arguments_.threads / 2; half >= arguments_.maxima; half /= 2) {
      if (thread_ < half) Slot(thread_).RaiseTo(Slot(thread_ + half));
      SyncBlock();
    }
    Sort(arguments_.maxima);
    const RowKey kth = Slot(arguments_.k - 1);
    SyncBlock();
    return kth;
  }

  // Puts the keys that reach the threshold in the slots, in any order. Returns how many there are,
  // which may be more than fit.
  HP_DEVICE int Gather(RowKey best, RowKey threshold) const {
    const auto offer = [&](RowKey key) {
      if (key < threshold) return;
      const int slot = AddAtomically(Gathered(), 1);
      if (slot < arguments_.capacity) Slot(slot) = key;
    };
    if (arguments_.stage != kSegments && thread_ < arguments_.carried) offer(CarriedKey(thread_));
    if (arguments_.k == 1) {
      offer(best);
    } else if (!(best < threshold)) {
      ForEachKey(offer);
    }
    SyncBlock();
    return Gathered();
  }

  // A bitonic sort of the first slots, best first. In this form every comparison has the same
  // direction, so slots past `count` act as padding without being touched.
  HP_DEVICE void Sort(int count) const {
    HP_NO_UNROLL
    for (int half = 1; half < count; half *= 2) {
      HP_NO_UNROLL
      for (int distance = half; distance > 0; distance /= 2) {
        const int partner_mask = distance == half ? 2 * half - 1 : distance;
        HP_NO_UNROLL
        for (int pair = thread_;; pair += arguments_.threads) {
          const int low = 2 * pair - (pair & (distance - 1));
          const int high = low ^ partner_mask;
          if (low >= count) break;
          if (high >= count) continue;
          const RowKey a = Slot(low);
          const RowKey b = Slot(high);
          if (a < b) {
            Slot(low) = b;
            Slot(high) = a;
          }
        }
        SyncBlock();
      }
    }
  }

  // The pitch is odd. The threads of the next stage then take the finalists of every segment in
  // turn, and those of every rank, so the best are spread over many threads.
  HP_DEVICE void WriteFinalists(int count) const {
    if (thread_ >= arguments_.k) return;
    const int first = thread_ * arguments_.pitch;
    RowKey key = RowKey::None();
    if (thread_ < count) key = Slot(thread_);
    Finalist(first + segment_) = key;
    if (segment_ == 0 && arguments_.pitch > arguments_.segments) {
      Finalist(first + arguments_.segments) = RowKey::None();
    }
  }

  // Scores are read again, since a key has lost the sign of a zero.
  HP_DEVICE void WriteResult(int count) const {
    Ranked<Lane> entry = {};
    if (thread_ < count) {
      const int index = Slot(thread_).index();
      if (index < kFirstColumnIndex) {
        entry = Carry(index);
      } else {
        entry = row_.At(index - kFirstColumnIndex);
      }
    }
    // The carry is rewritten in place.
    SyncBlock();
    if (thread_ >= count) return;
    if (arguments_.is_last != 0) {
      row_.Write(thread_, entry);
    } else {
      Carry(thread_) = entry;
    }
  }

  const SelectionArguments& arguments_;
  const int thread_;
  const int blocks_per_row_;
  const int number_;  // of the row
  const int segment_;
  const SelectedRow<Score, Value> row_;
};

}  // namespace halfpipe::kernel
