// Maps that transpose. A block takes one tile over the last axis and the cross axis. The tape runs
// along the last axis as usual, and an operand that is contiguous along the cross axis passes
// through shared memory, so that both sides move whole vectors.
#pragma once

#include "kernels/cuda/kernel/lanes.h"

namespace halfpipe::kernel {

// This block's tile. A launch has fewer than 2^31 elements.
template <int kRank, int kCross>
struct Tile {
  HP_DEVICE Tile(const Header& header, const Word* sizes)
      : cross_shift(header.cross_shift), last_shift(kTileShift - cross_shift) {
    auto rest = static_cast<unsigned>(BlockInGrid());
    HP_UNROLL
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const int shift = axis == kRank - 1 ? last_shift : (axis == kCross ? cross_shift : 0);
      const unsigned tiles = ((static_cast<unsigned>(sizes[axis]) - 1) >> shift) + 1;
      start[axis] = static_cast<int>(axis == 0 ? rest : rest % tiles) << shift;
      rest /= tiles;
    }
    cross_left = static_cast<int>(sizes[kCross]) - start[kCross];
    last_left = static_cast<int>(sizes[kRank - 1]) - start[kRank - 1];
  }

  // Moves `spot` to an element of the tile.
  template <int kWidth>
  HP_DEVICE void Place(Spot<kRank, kWidth>& spot, int cross, int last) const {
    HP_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const int within = axis == kRank - 1 ? last : (axis == kCross ? cross : 0);
      spot.index[axis] = static_cast<unsigned>(start[axis] + within);
    }
  }

  const int cross_shift;
  const int last_shift;
  int start[kRank];
  // From the tile's start to the end of each axis.
  int cross_left;
  int last_left;
};

// Visits this thread's groups of a tile, along the last axis.
template <int kRank, int kCross, int kWidth>
class TileWalk : public Spot<kRank, kWidth> {
 public:
  HP_DEVICE explicit TileWalk(const Tile<kRank, kCross>& whole)
      : tile(whole), element_(ThreadInBlock() * kWidth) {}

  HP_DEVICE bool Next() {
    do {
      if (element_ >= 1 << kTileShift) return false;
      cross = element_ >> tile.last_shift;
      last = element_ & ((1 << tile.last_shift) - 1);
      element_ += kBlockThreads * kWidth;
    } while (cross >= tile.cross_left || last >= tile.last_left);
    tile.Place(*this, cross, last);
    this->count = tile.last_left - last < kWidth ? tile.last_left - last : kWidth;
    return true;
  }

  const Tile<kRank, kCross>& tile;
  // The position within the tile.
  int cross = 0;
  int last = 0;

 private:
  int element_;
};

// One operand's tile, in lines along the cross axis. A barrier must separate Fill() from Load(),
// and Store() from Drain().
template <typename Type>
class alignas(16) SharedTile {
  using Stored = typename Type::Stored;
  using Group = Packet<Type, kGroup>;

 public:
  // `words` are those of the load.
  template <int kRank, int kCross>
  HP_DEVICE void Fill(const Word* words, const Tile<kRank, kCross>& tile) {
    Group groups[kGroupsPerThread] = {};
    HP_UNROLL
    for (int i = 0; i < kGroupsPerThread; ++i) {
      const CrossGroup at(words, tile, i);
      if (at.count > 0) groups[i] = Read<Type, kGroup>(at.address, words[1 + kCross], at.count);
    }
    HP_UNROLL
    for (int i = 0; i < kGroupsPerThread; ++i) {
      At<Group>(CrossGroup(words, tile, i).offset) = groups[i];
    }
  }

  template <int kRank, int kCross, int kWidth>
  HP_DEVICE Lanes<typename Type::Lane, kWidth> Load(const TileWalk<kRank, kCross, kWidth>& at) {
    const int shift = at.tile.cross_shift;
    const int first = Offset(shift, at.cross, at.last);
    Lanes<typename Type::Lane, kWidth> values;
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      values.lane[i] = Type::Widen(At<Stored>(first + i * (kElementBytes << shift)));
    }
    return values;
  }

  template <int kRank, int kCross, int kWidth, typename Values>
  HP_DEVICE void Store(const TileWalk<kRank, kCross, kWidth>& at, const Values& values) {
    const int shift = at.tile.cross_shift;
    const int first = Offset(shift, at.cross, at.last);
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      At<Stored>(first + i * (kElementBytes << shift)) = Type::Narrow(values[i]);
    }
  }

  // `words` are those of the store.
  template <int kRank, int kCross>
  HP_DEVICE void Drain(const Word* words, const Tile<kRank, kCross>& tile) {
    HP_NO_UNROLL
    for (int i = 0; i < kGroupsPerThread; ++i) {
      const CrossGroup at(words, tile, i);
      if (at.count <= 0) continue;
      const Word line[] = {at.address, words[1 + kCross]};
      const Group group = At<Group>(at.offset);
      kernel::Store<Type>(line, Spot<1, kGroup>{{0}, at.count}, group);
    }
  }

 private:
  static constexpr int kElementBytes = sizeof(Stored);
  static constexpr int kGroupsPerThread = (1 << kTileShift) / (kBlockThreads * kGroup);

  // One of this thread's groups along the cross axis.
  struct CrossGroup {
    template <int kRank, int kCross>
    HP_DEVICE CrossGroup(const Word* words, const Tile<kRank, kCross>& tile, int number) {
      const int element = (number * kBlockThreads + ThreadInBlock()) * kGroup;
      const int last = element >> tile.cross_shift;
      const int cross = element & ((1 << tile.cross_shift) - 1);
      Spot<kRank, 1> spot;
      tile.Place(spot, cross, last);
      address = words[0] + spot.Offset(words + 1) * kElementBytes;
      offset = Offset(tile.cross_shift, cross, last);
      const int left = last < tile.last_left ? tile.cross_left - cross : 0;
      count = left < kGroup ? left : kGroup;
    }

    Word address;
    int offset;
    int count;  // 0 or less outside the index space
  };

  // In a TileWalk, neighbouring threads are kGroup lines apart. A gap of 16 bytes after that many
  // lines puts them in different banks.
  static HP_DEVICE int Offset(int cross_shift, int cross, int last) {
    return ((last << cross_shift) + cross) * kElementBytes + (last >> 3) * 16;
  }

  template <typename T>
  HP_DEVICE T& At(int offset) {
    return *reinterpret_cast<T*>(bytes_ + offset);
  }

  unsigned char bytes_[(kElementBytes << kTileShift) + kTilePaddingBytes];
};

}  // namespace halfpipe::kernel
