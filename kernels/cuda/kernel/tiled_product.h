// A product on mma.sync, for sm_80 and later. A block computes one tile. cp.async fills a ring of
// stages in shared memory, from which ldmatrix feeds the tensor cores.
#pragma once

#include "kernels/cuda/kernel/product_tile.h"

namespace halfpipe::kernel {

// One operand's part of the stages. A line is a row of the left operand, or a column of the right.
//
// A stage keeps the operand's order in memory, in panels whose rows have kTileRowBytes. If the
// operand is contiguous along K there is one panel, with a row for each line. Otherwise there is a
// panel for every 64 lines, with a row for each k. A row's chunks are permuted by XOR with its
// number, so that the same chunk of eight rows lies in different banks.
template <int kLines, bool kAlongDepth, int kThreads>
class StagedOperand {
 public:
  // `lines` counts those from `first_line` to the operand's end.
  HP_DEVICE StagedOperand(Word matrix, Word row_stride, int first_line, int lines, int depth)
      : row_stride_(row_stride),
        source_(matrix + first_line * (kAlongDepth ? row_stride : kOperandBytes) +
                OwnRow() * row_stride + OwnChunk() * kChunkBytes),
        rows_left_((kAlongDepth ? lines : depth) - OwnRow()),
        bytes_left_((kAlongDepth ? depth : lines) * kOperandBytes - OwnChunk() * kChunkBytes) {}

  // Starts to copy the next kTileDepth of K, with zeros for whatever is beyond the operand.
  HP_DEVICE void CopyNext(SharedAddress stage) {
    stage += Swizzled(OwnRow(), OwnChunk());
    HP_UNROLL
    for (int panel = 0; panel < kLines / kPanelRows; ++panel) {
      const int bytes = max(0, min(kChunkBytes, bytes_left_ - panel * kTileRowBytes));
      HP_UNROLL
      for (int row = 0; row < kPanelRows; row += kThreads / kRowChunks) {
        CopyAsync(stage + (panel * kPanelRows + row) * kTileRowBytes,
                  source_ + row * row_stride_ + panel * kTileRowBytes,
                  row < rows_left_ ? bytes : 0);
      }
    }
    source_ += kAlongDepth ? kTileRowBytes : kTileDepth * row_stride_;
    if constexpr (kAlongDepth) {
      bytes_left_ -= kTileRowBytes;
    } else {
      rows_left_ -= kTileDepth;
    }
  }

  // Loads the four 8 x 8 matrices of a 16 x 16 block. `line` and `k` give the corner of the one
  // that this lane addresses, which is matrix lane / 8.
  static HP_DEVICE void Load(unsigned (&pairs)[4], SharedAddress stage, int line, int k) {
    const int row = ThreadInBlock() % 8;
    const int offset = kAlongDepth ? line * kTileRowBytes + Swizzled(row, k / kGroup)
                                   : (line / kTileDepth * kPanelRows + k) * kTileRowBytes +
                                         Swizzled(row, line % kTileDepth / kGroup);
    LoadMatrices<!kAlongDepth>(pairs, stage + offset);
  }

  // The first chunk of a stage that this thread fills, and where a chunk lies.
  static HP_DEVICE int OwnRow() { return ThreadInBlock() / kRowChunks; }
  static HP_DEVICE int OwnChunk() { return ThreadInBlock() % kRowChunks; }
  static HP_DEVICE int Swizzled(int row, int chunk) {
    return row * kTileRowBytes + (chunk ^ (row % kRowChunks)) * kChunkBytes;
  }

 private:
  static constexpr int kPanelRows = kAlongDepth ? kLines : kTileDepth;
  static constexpr int kRowChunks = kTileRowBytes / kChunkBytes;

  const Word row_stride_;
  // Of this thread's first chunk, and from there on.
  Word source_;
  int rows_left_;
  int bytes_left_;
};

// How the warps of a block share its tile, and multiply the stages.
template <typename Type, bool kLeftAlongDepth, bool kRightAlongDepth, typename Tiling>
class WarpTiles {
 public:
  using Left = StagedOperand<Tiling::kRows, kLeftAlongDepth, Tiling::kThreads>;
  using Right = StagedOperand<Tiling::kColumns, kRightAlongDepth, Tiling::kThreads>;

  static constexpr int kLeftBytes = Tiling::kRows * kTileRowBytes;
  // The warps stand in two rows.
  static constexpr int kWarpsAcross = Tiling::kThreads / kWarpThreads / 2;
  static constexpr int kWarpRows = Tiling::kRows / 2;
  static constexpr int kWarpColumns = Tiling::kColumns / kWarpsAcross;
  using Sums = float[kWarpRows / 16][kWarpColumns / 8][4];

  static HP_DEVICE SharedAddress StageAt(int stage) {
    return DynamicShared() + stage * Tiling::kStageBytes;
  }

  static HP_DEVICE void Multiply(SharedAddress stage, Sums& sums) {
    // These put the four matrices in the order that MultiplyAdd() takes them.
    const int odd = ThreadInBlock() & 8;
    const int upper = (ThreadInBlock() & 16) / 2;
    HP_UNROLL
    for (int k = 0; k < kTileDepth; k += 16) {
      unsigned a[kWarpRows / 16][4];
      HP_UNROLL
      for (int i = 0; i < kWarpRows / 16; ++i) {
        Left::Load(a[i], stage, WarpRow() + 16 * i + odd, k + upper);
      }
      HP_UNROLL
      for (int j = 0; j < kWarpColumns / 8; j += 2) {
        unsigned b[4];
        Right::Load(b, stage + kLeftBytes, WarpColumn() + 8 * j + upper, k + odd);
        HP_UNROLL
        for (int i = 0; i < kWarpRows / 16; ++i) {
          MultiplyAdd<Type>(sums[i][j], a[i], b[0], b[1]);
          MultiplyAdd<Type>(sums[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  // Runs the epilogue on the tile at `corner`. The first stage becomes the warps' scratch, so a
  // barrier must have followed the last Multiply().
  template <typename Epilogue, int kRank>
  static HP_DEVICE void Finish(const Epilogue& epilogue, Spot<kRank, kGroup> corner,
                               const Sums& sums) {
    corner.index[kRank - 2] += WarpRow();
    corner.index[kRank - 1] += WarpColumn();
    FinishPieces(epilogue, corner, sums, StageAt(0) + Warp() * kRegroupBytes);
  }

 private:
  static HP_DEVICE int Warp() { return ThreadInBlock() / kWarpThreads; }
  static HP_DEVICE int WarpRow() { return Warp() / kWarpsAcross * kWarpRows; }
  static HP_DEVICE int WarpColumn() { return Warp() % kWarpsAcross * kWarpColumns; }
};

template <typename Type, bool kLeftAlongDepth, bool kRightAlongDepth, typename Tiling>
class TiledProduct {
 public:
  using Arguments = TiledProductArguments;
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kResidentBlocks = Tiling::kResidentBlocks;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& arguments, const Epilogue& epilogue) {
    constexpr int kRank = Epilogue::kRank;
    const Word* sizes = epilogue.sizes();
    const int depth = arguments.tiles.depth;
    const auto tile =
        TilePlace::Of(Epilogue::Block(), arguments.tiles, Tiling::kRows, Tiling::kColumns);
    const auto corner = tile.Corner<kRank>(sizes);
    typename Warps::Left left(MatrixAt(arguments.left, corner), arguments.left.row_stride, tile.row,
                              static_cast<int>(sizes[kRank - 2]) - tile.row, depth);
    typename Warps::Right right(MatrixAt(arguments.right, corner), arguments.right.row_stride,
                                tile.column, static_cast<int>(sizes[kRank - 1]) - tile.column,
                                depth);

    // Past the end of K a group is empty, which keeps the count for AwaitCopies().
    const auto copy = [&](int k, int stage) {
      if (k < depth) {
        left.CopyNext(Warps::StageAt(stage));
        right.CopyNext(Warps::StageAt(stage) + Warps::kLeftBytes);
      }
      CommitCopies();
    };
    HP_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) copy(stage * kTileDepth, stage);

    typename Warps::Sums sums = {};
    HP_NO_UNROLL
    for (int k = 0, stage = 0, spent = kStages - 1; k < depth; k += kTileDepth) {
      AwaitCopies<kStages - 2>();
      SyncBlock();  // every thread's copies have landed, and no warp still reads the spent stage
      copy(k + (kStages - 1) * kTileDepth, spent);
      Warps::Multiply(Warps::StageAt(stage), sums);
      spent = stage;
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }

    SyncBlock();
    Warps::Finish(epilogue, corner, sums);
  }

 private:
  using Warps = WarpTiles<Type, kLeftAlongDepth, kRightAlongDepth, Tiling>;

  static constexpr int kStages = Tiling::kStages;
};

}  // namespace halfpipe::kernel
