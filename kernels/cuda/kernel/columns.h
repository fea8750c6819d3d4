// Reductions whose rows lie across memory, as in sum(x, axis=0). They make the same additions in
// the same order as those of rows.h.
#pragma once

#include "kernels/cuda/kernel/rows.h"

namespace halfpipe::kernel {

// Neighbouring threads have neighbouring rows, so a warp reads adjacent elements. That leaves a
// block few threads for each row. Each thread therefore takes turns as up to four members, and each
// run of 32 members goes to a block of its own, as one piece of the segment.
struct ColumnTeam : Team {
  static constexpr int kMostPieces = kBlockThreads / kWarpThreads;

  HP_DEVICE explicit ColumnTeam(const Header& launch)
      : Team(launch, launch.cross_shift, ThreadInBlock() & ((1 << launch.cross_shift) - 1),
             ThreadInBlock() >> launch.cross_shift, launch.segments > 1 || PieceShift(launch) > 0) {
  }

  HP_DEVICE int turns() const { return header.turns; }
  HP_DEVICE int pieces() const { return 1 << PieceShift(header); }
  HP_DEVICE int segment() const { return part >> PieceShift(header); }
  HP_DEVICE int Member(int turn) const {
    return (part & (pieces() - 1)) * kWarpThreads + thread * turns() + turn;
  }

  // A butterfly through shared memory. Every thread of the block must call this.
  template <typename Reduction, typename Lane>
  HP_DEVICE Lane CombineThreads(Lane value) const {
    HP_SHARED Lane of_thread[kBlockThreads];
    const int members = 1 << (header.team_shift - PieceShift(header));
    HP_NO_UNROLL
    for (int mask = 1; mask * turns() < members; mask *= 2) {
      of_thread[ThreadInBlock()] = value;
      SyncBlock();
      const Lane other = of_thread[ThreadInBlock() ^ (mask << header.cross_shift)];
      SyncBlock();
      value = CombinePair<Reduction>(value, other, (thread & mask) != 0);
    }
    return value;
  }

 private:
  static HP_DEVICE int PieceShift(const Header& header) {
    constexpr int kWarpShift = 5;
    return header.team_shift > kWarpShift ? header.team_shift - kWarpShift : 0;
  }
};

// Elements in a register each. Packing them would make each load wait for the one before.
template <typename Type, int kWidth>
struct Unpacked {
  typename Packet<Type, kWidth>::Register bits[kWidth];

  HP_DEVICE typename Type::Lane operator[](int lane) const {
    return Type::Widen(static_cast<typename Type::Stored>(bits[kWidth == 1 ? 0 : lane]));
  }
};

// A Load() of elements that lie far apart.
template <typename Type, int kRank, int kWidth>
HP_DEVICE Unpacked<Type, kWidth> LoadApart(const Word* words, const Spot<kRank, kWidth>& at) {
  using Stored = typename Type::Stored;
  const Word address = words[0] + at.Offset(words + 1) * kSize<Type>;
  const Word pitch = words[kRank] * kSize<Type>;
  Unpacked<Type, kWidth> elements = {};
  // With a branch of their own, the loads are all issued before the first one's use.
  if (at.count == kWidth) {
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) elements.bits[i] = Global<Stored>(address + i * pitch);
  } else {
    HP_UNROLL
    for (int i = 0; i < kWidth - 1; ++i) {
      if (i < at.count) elements.bits[i] = Global<Stored>(address + i * pitch);
    }
  }
  return elements;
}

}  // namespace halfpipe::kernel
