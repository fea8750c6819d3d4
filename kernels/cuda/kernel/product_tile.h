// What the product kernels share: where a tile lies, and how its sums reach the epilogue.
#pragma once

#include "kernels/cuda/kernel/epilogue.h"
#include "kernels/cuda/kernel/product_abi.h"
#include "kernels/cuda/kernel/tensor_core.h"

namespace halfpipe::kernel {

struct TilePlace {
  int batch;
  int row;
  int column;

  // Tiles are numbered down strips of 16, and then across. So those that run at the same time form
  // a rough square, and find each other's operands in L2.
  static HP_DEVICE TilePlace Of(unsigned tile, const TileCounts& tiles, int rows, int columns) {
    constexpr unsigned kStrip = 16;
    const unsigned batch = tile / (tiles.down * tiles.across);
    const unsigned in_batch = tile - batch * tiles.down * tiles.across;
    const unsigned top = in_batch / tiles.across / kStrip * kStrip;
    const unsigned height = tiles.down - top < kStrip ? tiles.down - top : kStrip;
    const unsigned in_strip = in_batch - top * tiles.across;
    return {static_cast<int>(batch), static_cast<int>(top + in_strip % height) * rows,
            static_cast<int>(in_strip / height) * columns};
  }

  // The tile's first element.
  template <int kRank>
  HP_DEVICE Spot<kRank, kGroup> Corner(const Word* sizes) const {
    Spot<kRank, kGroup> corner{};
    corner.template Place<0, kRank - 2>(sizes, batch);
    corner.index[kRank - 2] = row;
    corner.index[kRank - 1] = column;
    return corner;
  }
};

// The address of the operand's matrix in the batch of `at`.
template <int kRank>
HP_DEVICE Word MatrixAt(const ProductOperand& operand, const Spot<kRank, kGroup>& at) {
  Word address = operand.address;
  HP_UNROLL
  for (int axis = 0; axis < kRank - 2; ++axis)
    address += at.index[axis] * operand.batch_strides[axis];
  return address;
}

// Runs the epilogue on the group that is so many rows and columns past `at`, if the result has it.
template <typename Epilogue, int kRank>
HP_DEVICE void FinishGroup(const Epilogue& epilogue, Spot<kRank, kGroup> at, int rows, int columns,
                           const Lanes<float, kGroup>& sums) {
  // Unsigned 32-bit indices spare the tape half of its address arithmetic.
  const unsigned row = static_cast<unsigned>(at.index[kRank - 2]) + rows;
  const unsigned column = static_cast<unsigned>(at.index[kRank - 1]) + columns;
  const int left = static_cast<int>(epilogue.sizes()[kRank - 1]) - static_cast<int>(column);
  if (row >= static_cast<unsigned>(epilogue.sizes()[kRank - 2]) || left <= 0) return;
  at.index[kRank - 2] = row;
  at.index[kRank - 1] = column;
  at.count = left < kGroup ? left : kGroup;
  epilogue(at, sums);
}

// A warp holds its sums as fragments of 16 x 8, as in MultiplyAdd(), and finishes them in pieces of
// four fragments side by side. A piece takes two steps, in which each lane gets one group.
inline constexpr int kPieceFragments = 4;
inline constexpr int kStepsPerPiece = 2;

// Runs one step of the epilogue on the sums that start at `corner`. Steps must come in order. A
// lane holds two neighbours of each fragment, and a tape takes eight, so a piece is regrouped
// through the kRegroupBytes at `scratch`. `step` is a variable so that a loop compiles the tape
// only once.
template <int kDown, int kAcross, typename Epilogue, int kRank>
HP_DEVICE void FinishStep(const Epilogue& epilogue, const Spot<kRank, kGroup>& corner,
                          const float (&sums)[kDown][kAcross][4], SharedAddress scratch,
                          unsigned step) {
  constexpr int kPiecesAcross = kAcross / kPieceFragments;
  constexpr int kRowBytes = kRegroupBytes / 16;
  const unsigned piece = step / kStepsPerPiece;
  const unsigned half = step % kStepsPerPiece * 8;
  const int row = ThreadInBlock() % kWarpThreads / 4;
  const int quad = ThreadInBlock() % 4;
  // Permutes a row's 16-byte chunks, so that neither the stores nor the loads conflict on a bank.
  const int swizzle = (row % 4 * 2 + row % 2) * kChunkBytes;
  scratch += row * kRowBytes;

  if (half == 0) {
    SyncWarp();
    // Registers cannot be indexed by a variable.
    HP_UNROLL
    for (unsigned known = 0; known < kDown * kPiecesAcross; ++known) {
      if (known != piece) continue;
      HP_UNROLL
      for (int i = 0; i < kPieceFragments; ++i) {
        const float(&fragment)[4] =
            sums[known / kPiecesAcross][known % kPiecesAcross * kPieceFragments + i];
        const SharedAddress place = scratch + ((32 * i + 8 * quad) ^ swizzle);
        StorePair(place, fragment[0], fragment[1]);
        StorePair(place + 8 * kRowBytes, fragment[2], fragment[3]);
      }
    }
    SyncWarp();
  }
  const SharedAddress place = scratch + half * kRowBytes;
  const auto low = Shared<Packet<F32, 4>>(place + ((32 * quad) ^ swizzle));
  const auto high = Shared<Packet<F32, 4>>(place + ((32 * quad + kChunkBytes) ^ swizzle));
  FinishGroup(epilogue, corner, piece / kPiecesAcross * 16 + half + row,
              (piece % kPiecesAcross * kPieceFragments + quad) * kGroup,
              {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}});
}

// Runs the epilogue on all of a warp's sums.
template <int kDown, int kAcross, typename Epilogue, int kRank>
HP_DEVICE void FinishPieces(const Epilogue& epilogue, const Spot<kRank, kGroup>& corner,
                            const float (&sums)[kDown][kAcross][4], SharedAddress scratch) {
  HP_NO_UNROLL
  for (int step = 0; step < kDown * kAcross / kPieceFragments * kStepsPerPiece; ++step)
    FinishStep(epilogue, corner, sums, scratch, step);
}

}  // namespace halfpipe::kernel
