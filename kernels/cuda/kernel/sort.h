// A merge sort of rows. One launch sorts tiles in shared memory, and each later one merges pairs of
// runs. The threads of a block, and the blocks of a launch, each produce an equal part of a merge,
// and find their inputs by a search along the "merge path". A key holds its column, so no two are
// equal and the sort is stable.
#pragma once

#include "kernels/cuda/kernel/selection.h"

namespace halfpipe::kernel {

// Sorts by Rank, which is int or Word, and holds the RankOf() every element.
template <typename Element, typename Value, typename Rank>
class TileSort {
  using RowKey = Key<Rank>;
  using Keys = RowKey[kGroup];

 public:
  HP_DEVICE explicit TileSort(const SortArguments& arguments)
      : arguments_(arguments),
        thread_(ThreadInBlock()),
        first_row_(static_cast<unsigned>(BlockInGrid()) / arguments.tiles_per_row
                   << (kSortTileShift - arguments.row_shift)),
        first_column_(Word{static_cast<unsigned>(BlockInGrid()) % arguments.tiles_per_row}
                      << kSortTileShift) {}

  HP_DEVICE void Run() const {
    if (arguments_.run == 0) {
      SortTile();
    } else {
      // Only the first `kept` keys of a run can be among the results.
      if ((first_column_ & (2 * arguments_.run - 1)) >= arguments_.kept) return;
      MergeTile();
    }
    HP_NO_UNROLL
    for (int slot = thread_; slot < kSortTile; slot += kBlockThreads) Write(slot);
  }

 private:
  template <typename T>
  static HP_DEVICE T Least(T a, T b) {
    return a < b ? a : b;
  }

  // A gap after each thread's group spreads a warp's accesses over the banks.
  static HP_DEVICE RowKey& Slot(int index) {
    return Shared<RowKey>(DynamicShared() + kSelectionCounterBytes +
                          (index + index / kGroup) * sizeof(RowKey));
  }
  static HP_DEVICE unsigned& Split(int end) {
    return Shared<unsigned>(DynamicShared() + end * sizeof(unsigned));
  }
  // A tile holds several short rows, each padded to a power of two, or a part of a long one.
  HP_DEVICE unsigned RowOf(int slot) const { return first_row_ + (slot >> arguments_.row_shift); }
  HP_DEVICE Word ColumnOf(int slot) const {
    return first_column_ + (slot & ((1 << arguments_.row_shift) - 1));
  }
  HP_DEVICE bool IsUsed(int slot) const {
    return RowOf(slot) < arguments_.rows && ColumnOf(slot) < arguments_.columns;
  }
  HP_DEVICE RowKey& KeyIn(Word keys, Word column) const {
    return Global<RowKey>(keys + (first_row_ * arguments_.columns + column) * sizeof(RowKey));
  }

  template <typename T>
  HP_DEVICE T& At(const RowArray& array, unsigned row, Word column) const {
    Word address = array.origin + column * array.last_stride;
    HP_NO_UNROLL
    for (int axis = arguments_.leading_axes - 1; axis > 0; --axis) {
      address += row % arguments_.sizes[axis] * array.strides[axis];
      row /= arguments_.sizes[axis];
    }
    return Global<T>(address + row * array.strides[0]);
  }
  HP_DEVICE typename Element::Lane ElementAt(unsigned row, Word column) const {
    return Element::Widen(At<typename Element::Stored>(arguments_.elements, row, column));
  }

  // Greater keys come first, so an ascending sort inverts the ranks.
  HP_DEVICE RowKey KeyOf(int slot) const {
    if (!IsUsed(slot)) return RowKey::None();
    const auto rank = static_cast<Rank>(RankOf(ElementAt(RowOf(slot), ColumnOf(slot))));
    return RowKey::Of(arguments_.descends != 0 ? rank : ~rank, static_cast<int>(ColumnOf(slot)));
  }

  HP_DEVICE void SortTile() const {
    Keys keys;
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) keys[i] = KeyOf(thread_ + i * kBlockThreads);
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) Slot(thread_ + i * kBlockThreads) = keys[i];
    SyncBlock();

    const int first = thread_ * kGroup;
    const int padded_row = 1 << arguments_.row_shift;
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) keys[i] = Slot(first + i);
    SortInRegisters(keys, padded_row);
    StoreGroup(keys);
    HP_NO_UNROLL
    for (int run = kGroup; run < padded_row; run *= 2) {
      const int begin = first & -(2 * run);
      MergeSlots(begin, begin + run, begin + 2 * run);
    }
  }

  // A bitonic network, which sorts each run of `longest` keys, or all of them.
  template <int kRun = kGroup>
  static HP_DEVICE void SortInRegisters(Keys& keys, int longest) {
    if constexpr (kRun > 2) SortInRegisters<kRun / 2>(keys, longest);
    if (kRun > longest) return;
    HP_UNROLL
    for (int distance = kRun / 2; distance > 0; distance /= 2) {
      HP_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const int partner = i ^ (distance == kRun / 2 ? kRun - 1 : distance);
        if (partner < i) continue;
        const RowKey a = keys[i];
        const RowKey b = keys[partner];
        keys[i] = a < b ? b : a;
        keys[partner] = a < b ? a : b;
      }
    }
  }

  HP_DEVICE void StoreGroup(const Keys& keys) const {
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) Slot(thread_ * kGroup + i) = keys[i];
    SyncBlock();
  }

  // Merges the slots from `begin` to `middle` with those from there to `end`, in place.
  HP_DEVICE void MergeSlots(int begin, int middle, int end) const {
    const int first = thread_ * kGroup;
    // The slots before `a` and those from `middle` to `b` go to earlier threads.
    int a = first - (end - middle) < begin ? begin : first - (end - middle);
    for (int high = Least(first, middle); a < high;) {
      const int probe = (a + high) / 2;
      if (Slot(middle + first - probe - 1) < Slot(probe)) {
        a = probe + 1;
      } else {
        high = probe;
      }
    }
    int b = middle + first - a;

    const auto key_before = [](int index, int limit) {
      RowKey key = RowKey::None();
      if (index < limit) key = Slot(index);
      return key;
    };
    RowKey next_a = key_before(a, middle);
    RowKey next_b = key_before(b, end);
    Keys keys;
    HP_UNROLL
    for (RowKey& key : keys) {
      const bool takes_a = next_b < next_a;
      key = takes_a ? next_a : next_b;
      const RowKey next = takes_a ? key_before(++a, middle) : key_before(++b, end);
      next_a = takes_a ? next : next_a;
      next_b = takes_a ? next_b : next;
    }
    SyncBlock();
    StoreGroup(keys);
  }

  // A sorted run of the row, in `source`.
  struct Span {
    Word begin;
    Word length;
  };

  HP_DEVICE Span RunFrom(Word column) const {
    column = Least(column, arguments_.columns);
    return {column, Least(Least(arguments_.run, arguments_.kept), arguments_.columns - column)};
  }

  // How many of the first `count` keys of the merge come from `a`. A warp probes 32 places at once,
  // since each round waits for global memory.
  HP_DEVICE Word ShareOfFirst(Span a, Span b, Word count) const {
    Word low = count - Least(count, b.length);
    for (Word high = Least(count, a.length); low < high;) {
      const Word step = (high - low + kWarpThreads - 1) / kWarpThreads;
      const Word probe = low + thread_ % kWarpThreads * step;
      int taken = probe < high && KeyIn(arguments_.source, b.begin + count - probe - 1) <
                                      KeyIn(arguments_.source, a.begin + probe);
      HP_UNROLL
      for (int mask = 1; mask < kWarpThreads; mask *= 2) taken += Exchange(taken, mask);
      high = Least(high, low + taken * step);
      if (taken > 0) low += (taken - 1) * step + 1;
    }
    return low;
  }

  HP_DEVICE void MergeTile() const {
    const Word skipped = first_column_ & (2 * arguments_.run - 1);
    const Span a = RunFrom(first_column_ - skipped);
    const Span b = RunFrom(first_column_ - skipped + arguments_.run);
    const auto count = static_cast<int>(Least(Word{kSortTile}, a.length + b.length - skipped));
    if (const int warp = thread_ / kWarpThreads; warp < 2) {
      const Word share = ShareOfFirst(a, b, skipped + warp * count);
      if (thread_ % kWarpThreads == 0) Split(warp) = static_cast<unsigned>(share);
    }
    SyncBlock();

    const Word a_skipped = Split(0);
    const auto middle = static_cast<int>(Split(1) - a_skipped);
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const int slot = thread_ + i * kBlockThreads;
      const Word start =
          slot < middle ? a.begin + a_skipped : b.begin + (skipped - a_skipped) - middle;
      RowKey key = RowKey::None();
      if (slot < count) key = KeyIn(arguments_.source, start + slot);
      Slot(slot) = key;
    }
    SyncBlock();
    MergeSlots(0, middle, kSortTile);
  }

  // Values are read again, since a key has lost the sign of a zero.
  HP_DEVICE void Write(int slot) const {
    if (!IsUsed(slot)) return;
    const Word place = ColumnOf(slot);
    if (arguments_.target != 0) {
      KeyIn(arguments_.target, place) = Slot(slot);
      return;
    }
    if (place >= arguments_.kept) return;
    const unsigned row = RowOf(slot);
    const Word column = static_cast<unsigned>(Slot(slot).index());
    if (arguments_.values.origin != 0) {
      At<typename Value::Stored>(arguments_.values, row, place) =
          Value::Narrow(ElementAt(row, column));
    }
    if (arguments_.positions.origin != 0) {
      At<Word>(arguments_.positions, row, place) =
          arguments_.labels.origin != 0 ? At<Word>(arguments_.labels, row, column) : column;
    }
  }

  const SortArguments& arguments_;
  const int thread_;
  const unsigned first_row_;
  const Word first_column_;
};

}  // namespace halfpipe::kernel
