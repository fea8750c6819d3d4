// A convolution on mma.sync, as an implicit GEMM. For each group, the left operand is the filters,
// which are contiguous along K. The right one has a column for each pixel of every image, and is
// gathered from the windows straight into shared memory. Each row of pixels is padded to whole
// groups of kGroup columns.
#pragma once

#include "kernels/cuda/kernel/conv/direct.h"
#include "kernels/cuda/kernel/tiled_product.h"

namespace halfpipe::kernel {

// Shows a tape over [images, filters, height, width] as the epilogue of one group's product.
template <typename Epilogue>
class ConvAsProduct {
 public:
  HP_DEVICE ConvAsProduct(const ConvArguments& conv, const Epilogue& epilogue)
      : epilogue_(epilogue),
        row_groups_(static_cast<unsigned>(epilogue.sizes()[3] + kGroup - 1) / kGroup),
        sizes_{conv.groups, conv.filters,
               epilogue.sizes()[0] * epilogue.sizes()[2] * row_groups_ * kGroup} {}

  HP_DEVICE const Word* sizes() const { return sizes_; }

  // The group of pixels that starts at a column of the product. Past the last, its count is 0.
  HP_DEVICE Spot<4, kGroup> PixelsAt(unsigned column) const {
    const auto height = static_cast<unsigned>(epilogue_.sizes()[2]);
    const unsigned row = column / kGroup / row_groups_;
    Spot<4, kGroup> at = {{row / height, 0, row % height}};
    PlaceInRow(at, column / kGroup % row_groups_, epilogue_.sizes()[3]);
    if (column >= sizes_[2]) at.count = 0;
    return at;
  }

  HP_DEVICE void operator()(const Spot<3, kGroup>& in_product,
                            const Lanes<float, kGroup>& sums) const {
    Spot<4, kGroup> at = PixelsAt(static_cast<unsigned>(in_product.index[2]));
    at.index[1] = in_product.index[0] * sizes_[1] + in_product.index[1];
    epilogue_(at, sums);
  }

 private:
  const Epilogue& epilogue_;
  const unsigned row_groups_;
  const Word sizes_[3];
};

template <typename Type>
class TiledConv {
 public:
  using Arguments = ConvArguments;
  static constexpr int kThreads = ConvTiling::kThreads;
  static constexpr int kResidentBlocks = ConvTiling::kResidentBlocks;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& conv, const Epilogue& epilogue) {
    const ConvAsProduct<Epilogue> product(conv, epilogue);
    const unsigned taps = conv.size[0] * conv.size[1];
    const int depth = static_cast<int>(conv.channels) * taps;
    const auto tiles_of = [](Word lines) {
      return static_cast<unsigned>(lines + kSide - 1) / kSide;
    };
    const auto tile = TilePlace::Of(
        Epilogue::Block(), {tiles_of(conv.filters), tiles_of(product.sizes()[2])}, kSide, kSide);
    const NeighbourWindows<Type> windows(
        conv, product.PixelsAt(tile.column + Operand::OwnChunk() * kGroup), tile.batch);

    // The next step's chunks wait in registers while this one is multiplied.
    Chunk filters[kChunks];
    Chunk pixels[kChunks];
    const auto load = [&](int first) {
      HP_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const int row = Operand::OwnRow() + i * kRowsAtOnce;
        const int k = first + Operand::OwnChunk() * kGroup;
        const Word filter = tile.batch * conv.filters + tile.row + row;
        filters[i] = Read<Type, kGroup>(
            conv.weights.address + (filter * conv.weights.strides[0] + k) * kOperandBytes, 1,
            tile.row + row < conv.filters ? min(depth - k, kGroup) : 0);
        const unsigned tap = (first + row) % taps;
        pixels[i] = first + row < depth
                        ? windows.Tap((first + row) / taps, tap / conv.size[1], tap % conv.size[1])
                        : Chunk{};
      }
    };

    typename Warps::Sums sums = {};
    HP_NO_UNROLL
    for (int k = 0, stage = 0; k < depth + kTileDepth; k += kTileDepth, stage ^= 1) {
      if (k < depth) load(k);
      if (k > 0) Warps::Multiply(Warps::StageAt(stage ^ 1), sums);
      if (k < depth) Store(filters, pixels, Warps::StageAt(stage));
      SyncBlock();
    }
    Warps::Finish(product, tile.Corner<3>(product.sizes()), sums);
  }

 private:
  using Warps = WarpTiles<Type, true, false, ConvTiling>;
  // A stage of either operand is 64 rows of 128 bytes, so a thread has the same chunks of both.
  using Operand = typename Warps::Left;
  using Chunk = Packet<Type, kGroup>;

  static constexpr int kSide = kTileDepth;
  static_assert(ConvTiling::kRows == kSide && ConvTiling::kColumns == kSide);
  static constexpr int kRowsAtOnce = kThreads * kChunkBytes / kTileRowBytes;
  static constexpr int kChunks = kSide / kRowsAtOnce;

  static HP_DEVICE void Store(const Chunk (&filters)[kChunks], const Chunk (&pixels)[kChunks],
                              SharedAddress stage) {
    stage += Operand::Swizzled(Operand::OwnRow(), Operand::OwnChunk());
    HP_UNROLL
    for (int i = 0; i < kChunks; ++i, stage += kRowsAtOnce * kTileRowBytes) {
      Shared<Chunk>(stage) = filters[i];
      Shared<Chunk>(stage + Warps::kLeftBytes) = pixels[i];
    }
  }
};

}  // namespace halfpipe::kernel
