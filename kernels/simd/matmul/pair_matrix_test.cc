#include "kernels/simd/matmul/pair_matrix.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdint>
#include <random>
#include <vector>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(Pairs);

Matrix MatrixOf(const std::vector<uint16_t>& bits, int64_t row_stride, int64_t column_stride) {
  return {reinterpret_cast<const std::byte*>(bits.data()), DType::kBf16, row_stride, column_stride};
}

TEST_P(Pairs, JoinNeighboursInEitherLayoutAndPadWithZeros) {
  constexpr int64_t kPitch = 96;
  std::minstd_rand random(1);
  for (int round = 0; round < 80; ++round) {
    const int64_t rows = 1 + random() % 70;
    const int64_t columns = 1 + random() % 70;
    const int64_t row_stride = round % 2 == 0 ? columns : 1;
    const int64_t column_stride = round % 2 == 0 ? 1 : rows;
    const bool joins_rows = round % 4 < 2;
    std::vector<uint16_t> bits(rows * columns);
    for (uint16_t& element : bits) element = 0x3000 + random() % 0x2000;
    const auto at = [&](int64_t row, int64_t column) -> uint32_t {
      return row < rows && column < columns ? bits[row * row_stride + column * column_stride] : 0;
    };

    std::vector<float> expected((rows + 1) * kPitch, -1);
    std::vector<float> got = expected;
    for (int64_t row = 0; row < (joins_rows ? DivideUp(rows, 2) : rows); ++row) {
      for (int64_t i = 0;
           i < RoundUp(joins_rows ? columns : DivideUp(columns, 2), BestMicrokernels().lanes);
           ++i) {
        expected[row * kPitch + i] =
            std::bit_cast<float>(joins_rows ? at(2 * row, i) << 16 | at(2 * row + 1, i)
                                            : at(row, 2 * i) << 16 | at(row, 2 * i + 1));
      }
    }
    Prefetcher none;
    EXPECT_TRUE(PairMatrix(MatrixOf(bits, row_stride, column_stride), rows, columns,
                           joins_rows ? Pairing::kRows : Pairing::kColumns, got.data(), kPitch,
                           none));
    EXPECT_EQ(got, expected) << "round " << round;
  }
}

TEST_P(Pairs, HoldZerosAndSizesFromTwoToTheMinus56ToInfinity) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const float size = std::bit_cast<float>((bits & 0x7fff) << 16);
    std::vector<uint16_t> row(3, 0x3f80);
    row[bits % 3] = bits;
    std::vector<float> words(16);
    Prefetcher none;
    ASSERT_EQ(PairMatrix(MatrixOf(row, 3, 1), 1, 3, Pairing::kColumns, words.data(), 16, none),
              size == 0 || size >= 0x1p-56F)
        << bits;
  }
}

// Without this, the tests that force the pairs' path could pass with no check of the range.
TEST_P(Pairs, MicrokernelsAddBothHalvesAndFlushSubnormals) {
  const auto dot = [](uint32_t a_word, uint32_t b_word) {
    const auto a = std::bit_cast<float>(a_word);
    alignas(64) std::array<float, 16> b;
    b.fill(std::bit_cast<float>(b_word));
    std::array<float, 16> c = {};
    Prefetcher none;
    BestMicrokernels().on_pairs[0][0](
        {.a = &a, .b = b.data(), .depth = 1, .c = c.data(), .starts_chain = true}, none);
    return c[0];
  };
  EXPECT_EQ(dot(0x4000'4040, 0x40a0'40e0), 2 * 5 + 3 * 7);
  EXPECT_EQ(dot(0x0001'0000, 0x7f00'0000), 0);  // a subnormal factor
  EXPECT_EQ(dot(0x1c80'0000, 0x1c80'0000), 0);  // 2^-70 squared
}

}  // namespace
}  // namespace halfpipe::simd
