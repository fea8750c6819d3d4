// A product of 1 to 16 rows, for sm_80 and later, which is bound by reading the right operand. That
// goes from memory straight into registers, 16 bytes a lane, as the 16-row factor of mma.sync, so
// the kernel computes the transposed product.
//
// mma.sync wants each lane's elements of K in pairs that lie apart. But a sum may take K in any
// order that its two factors agree on, so a lane uses eight neighbours for two instructions.
//
// `Right` is `Type`, or else U8 or I8. A lane then loads 8 bytes, and widens them in registers.
#pragma once

#include "kernels/cuda/kernel/product_tile.h"

namespace halfpipe::kernel {

template <typename Byte>
inline constexpr unsigned kByteBias = 0;
template <>
inline constexpr unsigned kByteBias<I8> = 128;

// The first or the `second` two of four `bytes`, as a pair of 16-bit floats. Conversion
// instructions are too slow to keep up with memory. So a byte, biased to be unsigned, becomes the
// low bits of a float whose ulp is 1, and a subtraction leaves its value.
template <typename Type, typename Byte>
HP_DEVICE unsigned WidenBytePair(unsigned bytes, int second) {
  constexpr unsigned kBias = kByteBias<Byte>;
  const unsigned biased = bytes ^ kBias * 0x01010101U;
  if constexpr (kIsBf16<Type>) {
    // bf16 has too few bits for that, but is the upper half of an f32.
    constexpr unsigned kUnitUlp = 0x4b000000U;  // 2^23
    const auto widen = [&](int byte) {
      const float sum = bodies::FromBits(__byte_perm(biased, kUnitUlp, 0x7650 + byte));
      return bodies::BitsOf(sum - bodies::FromBits(kUnitUlp + kBias));
    };
    return __byte_perm(widen(2 * second), widen(2 * second + 1), 0x7632);
  } else {
    constexpr unsigned kUnitUlp = 0x64006400U;  // 2^10, twice
    const unsigned sums = __byte_perm(biased, kUnitUlp, second != 0 ? 0x5352 : 0x5150);
    unsigned pair;
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(sums), "r"(kUnitUlp + kBias * 0x00010001U));
    return pair;
  }
}

template <typename Type, typename Right, bool kRightAlongDepth>
class FewRowProduct {
 public:
  using Arguments = FewRowProductArguments;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 2;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& arguments, const Epilogue& epilogue) {
    constexpr int kRank = Epilogue::kRank;
    const Word* sizes = epilogue.sizes();
    const int rows = static_cast<int>(sizes[kRank - 2]);
    const int splits = static_cast<int>(arguments.splits);
    const int block_columns = kFewRowWarps / splits * kColumns;
    const auto tile = TilePlace::Of(Epilogue::Block(), arguments.tiles, kFewRows, block_columns);
    const auto corner = tile.Corner<kRank>(sizes);

    const int warp = ThreadInBlock() / kWarpThreads;
    const int column = tile.column + warp / splits * kColumns;
    const Factors factors = {
        MatrixAt(arguments.left, corner),
        arguments.left.row_stride,
        rows,
        MatrixAt(arguments.right, corner) +
            column * (kRightAlongDepth ? arguments.right.row_stride : kSize<Right>),
        arguments.right.row_stride,
        static_cast<int>(sizes[kRank - 1]) - column,
        arguments.tiles.depth};
    Sums sums = {};
    HP_NO_UNROLL
    for (int k = warp % splits * kRoundDepth; k < factors.depth; k += splits * kRoundDepth) {
      MultiplyRound(factors, k, sums);
    }

    HP_SHARED alignas(16) float partials[kFewRowWarps][kFewRows][kColumns + 4];
    Spread(sums, partials[warp]);
    SyncBlock();
    const int groups_across = block_columns / kGroup;
    HP_NO_UNROLL
    for (int group = ThreadInBlock(); group < rows * groups_across; group += kThreads) {
      const int row = group / groups_across;
      const int first = group % groups_across * kGroup;
      Lanes<float, kGroup> total = {};
      for (int split = 0; split < splits; ++split) {
        const float* part = &partials[first / kColumns * splits + split][row][first % kColumns];
        HP_UNROLL
        for (int i = 0; i < kGroup; ++i) total.lane[i] += part[i];
      }
      FinishGroup(epilogue, corner, row, first, total);
    }
  }

 private:
  static constexpr int kColumns = kFewRowColumns<kRightAlongDepth>;
  static constexpr int kRoundDepth = kFewRowRoundDepth<kRightAlongDepth>;
  static constexpr int kSteps = kRoundDepth / kFewRowDepth;
  static constexpr int kLoadsPerStep = 8 / kSteps;
  // By 16 columns, and by 8 rows.
  using Sums = float[kColumns / 16][2][4];
  using Chunk = Packet<Type, kGroup>;

  // From the warp's first column on.
  struct Factors {
    Word left;
    Word left_stride;
    int rows;
    Word right;
    Word right_stride;
    int columns;
    int depth;
  };

  static HP_DEVICE int Line() { return ThreadInBlock() % kWarpThreads / 4; }
  static HP_DEVICE int Quad() { return ThreadInBlock() % 4; }

  template <typename Element>
  static HP_DEVICE auto LoadIf(bool exists, Word matrix, Word stride, int row, int column) {
    using Loaded = Packet<Element, kGroup>;
    Loaded chunk = {};
    if (exists) chunk = Global<Loaded>(matrix + row * stride + column * kSize<Element>);
    return chunk;
  }

  static HP_DEVICE Chunk Widened(const Packet<Right, kGroup>& loaded) {
    if constexpr (kSize<Right> == 1) {
      Chunk chunk;
      HP_UNROLL
      for (int pair = 0; pair < kGroup / 2; ++pair) {
        chunk.registers[pair] = WidenBytePair<Type, Right>(loaded.registers[pair / 2], pair % 2);
      }
      return chunk;
    } else {
      return loaded;
    }
  }

  static HP_DEVICE void MultiplyRound(const Factors& f, int first, Sums& sums) {
    Packet<Right, kGroup> right[kSteps][kLoadsPerStep];
    Chunk left[kSteps][2];
    HP_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k = first + step * kFewRowDepth + Quad() * kGroup;
      HP_UNROLL
      for (int i = 0; i < kLoadsPerStep; ++i) {
        if constexpr (kRightAlongDepth) {
          const int column = Line() + 8 * i;
          right[step][i] =
              LoadIf<Right>(column < f.columns && k < f.depth, f.right, f.right_stride, column, k);
        } else {
          const int column = Line() * kGroup;
          right[step][i] = LoadIf<Right>(column < f.columns && k < f.depth, f.right, f.right_stride,
                                         k + i, column);
        }
      }
      HP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = Line() + 8 * half;
        left[step][half] = LoadIf<Type>(row < f.rows && k < f.depth, f.left, f.left_stride, row, k);
      }
    }
    HP_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Chunk widened[kLoadsPerStep];
      HP_UNROLL
      for (int i = 0; i < kLoadsPerStep; ++i) widened[i] = Widened(right[step][i]);
      MultiplyStep(left[step], widened, sums);
    }
  }

  static HP_DEVICE void MultiplyStep(const Chunk (&left)[2], const Chunk (&right)[kLoadsPerStep],
                                     Sums& sums) {
    HP_UNROLL
    for (int pair = 0; pair < 4; pair += 2) {
      HP_UNROLL
      for (int i = 0; i < kColumns / 16; ++i) {
        const unsigned a[4] = {PairOf(right, i, 0, pair), PairOf(right, i, 1, pair),
                               PairOf(right, i, 0, pair + 1), PairOf(right, i, 1, pair + 1)};
        HP_UNROLL
        for (int half = 0; half < 2; ++half) {
          MultiplyAdd<Type>(sums[i][half], a, left[half].registers[pair],
                            left[half].registers[pair + 1]);
        }
      }
    }
  }

  // In each 16 columns, a lane has two: this is the first or the `second` of them.
  static HP_DEVICE int ColumnOf(int sixteen, int second) {
    return kRightAlongDepth ? Line() + 8 * second : Line() * kGroup + 2 * sixteen + second;
  }

  // One of the four pairs along K that the lane has of that column.
  static HP_DEVICE unsigned PairOf(const Chunk (&right)[kLoadsPerStep], int sixteen, int second,
                                   int pair) {
    if constexpr (kRightAlongDepth) {
      return right[second].registers[pair];
    } else {
      return __byte_perm(right[2 * pair].registers[sixteen], right[2 * pair + 1].registers[sixteen],
                         second != 0 ? 0x7632 : 0x5410);
    }
  }

  static HP_DEVICE void Spread(const Sums& sums, float (&target)[kFewRows][kColumns + 4]) {
    HP_UNROLL
    for (int i = 0; i < kColumns / 16; ++i) {
      HP_UNROLL
      for (int half = 0; half < 2; ++half) {
        HP_UNROLL
        for (int j = 0; j < 4; ++j) {
          target[8 * half + 2 * Quad() + j % 2][ColumnOf(i, j / 2)] = sums[i][half][j];
        }
      }
    }
  }
};

}  // namespace halfpipe::kernel
