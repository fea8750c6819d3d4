// What the host passes to the product kernels, and the sizes of their tiles. Their operands are
// both f16 or both bf16, and each of an operand's rows in memory starts at a multiple of 16 bytes.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel {

inline constexpr int kMaxBatchRank = 6;
inline constexpr int kOperandBytes = 2;

// A tile goes through K this far at a time. A row in shared memory is as long, and so spans all
// banks.
inline constexpr int kTileDepth = 64;
inline constexpr int kTileRowBytes = kTileDepth * kOperandBytes;
// The shared memory in which a warp regroups 16 x 32 sums for the epilogue.
inline constexpr int kRegroupBytes = 16 * 32 * 4;

// A thread block computes kRows x kColumns sums, and buffers its operands for kStages steps along
// K.
template <int kTileRows, int kTileColumns, int kPipelineStages, int kWarps, int kBlocks>
struct Tiling {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStages = kPipelineStages;
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kResidentBlocks = kBlocks;  // on one multiprocessor
  static constexpr int kStageBytes = (kRows + kColumns) * kTileRowBytes;
};

// For mma.sync. Both fit the 99 KiB of shared memory that the smallest GPUs allow a block.
using SmallTiling = Tiling<64, 64, 3, 4, 4>;
using LargeTiling = Tiling<128, 128, 3, 4, 2>;
// For wgmma. The wide tile needs fewer loads for each sum. Two square tiles fit a multiprocessor,
// so one multiplies while the other runs its epilogue, which pays when K is small.
using SquareWarpgroupTiling = Tiling<128, 128, 3, 8, 2>;
using WideWarpgroupTiling = Tiling<128, 256, 4, 8, 1>;

inline constexpr int kBarrierBytes = 8;
// The wgmma kernel's shared memory: the stages, each warp's place to regroup, and a barrier for
// each stage.
template <typename T>
inline constexpr int kWarpgroupSharedBytes =
    T::kStages * (T::kStageBytes + kBarrierBytes) + T::kThreads / kWarpThreads * kRegroupBytes;

// Strides count bytes.
struct ProductOperand {
  Word address;
  Word row_stride;  // along whichever of its two axes is not contiguous
  Word batch_strides[kMaxBatchRank];
};

// Tiles are numbered through all batches. There are fewer than 2^31, as there are rows and columns.
struct TileCounts {
  unsigned down;
  unsigned across;
  unsigned total;
  int depth;  // K
};

struct TiledProductArguments {
  ProductOperand left;
  ProductOperand right;
  TileCounts tiles;
};

// A CUtensorMap over the contiguous axis, the other axis and the batch.
struct alignas(kFusedAlignment) TensorMap {
  Word opaque[16];
};

struct WarpgroupProductArguments {
  TensorMap left;
  TensorMap right;
  TileCounts tiles;
  // 1, or 0 for an operand that is the same in every batch.
  int left_batch_step;
  int right_batch_step;
};

inline constexpr int kFewRows = 16;
inline constexpr int kFewRowWarps = kBlockThreads / kWarpThreads;
// The columns of one warp, by whether the right operand is contiguous along K.
template <bool kAlongDepth>
inline constexpr int kFewRowColumns = kAlongDepth ? 16 : 64;
// A warp takes K this far at a time: 16 bytes for each of the four lanes that share a row.
inline constexpr int kFewRowDepth = 4 * kGroup;
// A round is the steps whose loads are in flight together: eight of the right operand for each
// lane.
template <bool kAlongDepth>
inline constexpr int kFewRowRoundDepth = (kAlongDepth ? 4 : 1) * kFewRowDepth;

// The left operand is contiguous along K. The length of each contiguous axis is a multiple of
// kGroup.
struct FewRowProductArguments {
  ProductOperand left;
  ProductOperand right;
  TileCounts tiles;
  Word splits;  // the warps that share a column, each with a part of K: a power of two
};

}  // namespace halfpipe::kernel
