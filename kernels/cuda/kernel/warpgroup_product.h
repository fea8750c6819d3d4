// A product on wgmma, for sm_90. Each warpgroup of a block takes 64 rows of a tile. One thread has
// TMA refill a ring of stages in shared memory. A block goes through many tiles, and the ring runs
// on from one to the next, so the first stages of a tile arrive during the epilogue of the one
// before.
#pragma once

#include "kernels/cuda/kernel/product_tile.h"
#include "kernels/cuda/kernel/warpgroup.h"

namespace halfpipe::kernel {

// One operand's part of a stage, which is laid out as that of a StagedOperand.
template <int kLines, bool kAlongDepth>
struct BoxedOperand {
  static constexpr int kPanelBytes = kTileDepth * kTileRowBytes;

  // The map's box is one panel.
  static HP_DEVICE void Copy(SharedAddress stage, const TensorMap& map, int batch, int line, int k,
                             SharedAddress barrier) {
    if constexpr (kAlongDepth) {
      CopyBox(stage, map, k, line, batch, barrier);
    } else {
      HP_UNROLL
      for (int i = 0; i < kLines; i += kTileDepth) {
        CopyBox(stage + i * kTileRowBytes, map, line + i, k, batch, barrier);
      }
    }
  }

  // `line` is a multiple of 64, and `k` of 16.
  static HP_DEVICE unsigned long long At(SharedAddress stage, int line, int k) {
    const int depth_bytes = k * (kAlongDepth ? kOperandBytes : kTileRowBytes);
    return MatrixDescriptor(stage + line * kTileRowBytes, kPanelBytes) + (depth_bytes >> 4);
  }
};

template <typename Type, bool kLeftAlongDepth, bool kRightAlongDepth, typename Tiling>
class WarpgroupProduct {
 public:
  using Arguments = WarpgroupProductArguments;
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kResidentBlocks = Tiling::kResidentBlocks;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& arguments, const Epilogue& epilogue) {
    constexpr int kRank = Epilogue::kRank;
    // The shuffle tells the compiler that this is the same in all lanes.
    const int warp = __shfl_sync(0xffffffffU, ThreadInBlock() / kWarpThreads, 0);
    Loader loader(arguments, Epilogue::Block(), Epilogue::Blocks());
    if (ThreadInBlock() == 0) {
      PrefetchMap(arguments.left);
      PrefetchMap(arguments.right);
      InitCopyBarriers(BarrierOf(0), kStages);
    }
    SyncBlock();
    HP_NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) loader.Refill(stage);

    int stage = 0;
    int parity = 0;
    const SharedAddress scratch = StageAt(kStages) + warp * kRegroupBytes;
    for (unsigned tile = Epilogue::Block(); tile < arguments.tiles.total;
         tile += Epilogue::Blocks()) {
      float sums[1][Tiling::kColumns / 8][4] = {};
      int spent = 0;
      HP_NO_UNROLL
      for (int k = 0; k < arguments.tiles.depth; k += kTileDepth) {
        AwaitPhase(BarrierOf(stage), parity);
        Multiply(StageAt(stage), warp / 4 * 64, sums[0]);
        // The tensor cores stay busy with this stage while the one before is refilled.
        AwaitMultiplies<1>();
        if (k > 0) Recycle(spent, loader);
        spent = stage;
        stage = stage == kStages - 1 ? 0 : stage + 1;
        if (stage == 0) parity ^= 1;
      }
      AwaitMultiplies<0>();
      PinSums(sums[0]);
      Recycle(spent, loader);

      auto corner = PlaceOf(tile, arguments).template Corner<kRank>(epilogue.sizes());
      corner.index[kRank - 2] += 16 * warp;
      FinishPieces(epilogue, corner, sums, scratch);
    }
  }

 private:
  using Left = BoxedOperand<Tiling::kRows, kLeftAlongDepth>;
  using Right = BoxedOperand<Tiling::kColumns, kRightAlongDepth>;

  static_assert(Tiling::kRows == kThreads / kWarpgroupThreads * 64);
  static constexpr int kStages = Tiling::kStages;
  static constexpr int kLeftBytes = Tiling::kRows * kTileRowBytes;

  static HP_DEVICE SharedAddress StageAt(int stage) {
    return DynamicShared() + stage * Tiling::kStageBytes;
  }
  static HP_DEVICE SharedAddress BarrierOf(int stage) {
    return DynamicShared() + kWarpgroupSharedBytes<Tiling> - (kStages - stage) * kBarrierBytes;
  }
  static HP_DEVICE TilePlace PlaceOf(unsigned tile, const Arguments& arguments) {
    return TilePlace::Of(tile, arguments.tiles, Tiling::kRows, Tiling::kColumns);
  }

  // Goes through the block's tiles and their steps along K, ahead of the multiplies.
  class Loader {
   public:
    HP_DEVICE Loader(const Arguments& arguments, unsigned block, unsigned blocks)
        : arguments_(arguments), blocks_(blocks), tile_(block) {}

    // Does nothing but in the block's first thread.
    HP_DEVICE void Refill(int stage) {
      if (ThreadInBlock() != 0 || tile_ >= arguments_.tiles.total) return;
      if (k_ == 0) place_ = PlaceOf(tile_, arguments_);
      const SharedAddress barrier = BarrierOf(stage);
      ExpectBytes(barrier, Tiling::kStageBytes);
      Left::Copy(StageAt(stage), arguments_.left, place_.batch * arguments_.left_batch_step,
                 place_.row, k_, barrier);
      Right::Copy(StageAt(stage) + kLeftBytes, arguments_.right,
                  place_.batch * arguments_.right_batch_step, place_.column, k_, barrier);
      k_ += kTileDepth;
      if (k_ < arguments_.tiles.depth) return;
      k_ = 0;
      tile_ += blocks_;
    }

   private:
    const Arguments& arguments_;
    const unsigned blocks_;
    unsigned tile_;
    TilePlace place_ = {};
    int k_ = 0;
  };

  // This warp's multiplies from the stage must have ended.
  static HP_DEVICE void Recycle(int stage, Loader& loader) {
    SyncBlock();  // so have those of all the others
    loader.Refill(stage);
    SyncWarp();
  }

  static HP_DEVICE void Multiply(SharedAddress stage, int row,
                                 float (&sums)[Tiling::kColumns / 8][4]) {
    PinSums(sums);
    BeginMultiplies();
    HP_UNROLL
    for (int k = 0; k < kTileDepth; k += 16) {
      WarpgroupMultiplyAdd<Type, kLeftAlongDepth, kRightAlongDepth>(
          sums, Left::At(stage, row, k), Right::At(stage + kLeftBytes, 0, k));
    }
    CommitMultiplies();
  }
};

}  // namespace halfpipe::kernel
