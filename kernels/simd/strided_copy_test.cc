#include "kernels/simd/strided_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

HP_TEST_ON_EVERY_TARGET(StridedCopyTest);

// Just the memory that a patch reaches, so that a sanitizer sees any access beyond it.
struct Memory {
  Memory(int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride, int64_t size)
      : bytes((1 + (rows - 1) * row_stride + (columns - 1) * std::abs(column_stride)) * size),
        patch{bytes.data() + (column_stride < 0 ? (1 - columns) * column_stride * size : 0),
              row_stride, column_stride} {}

  std::vector<std::byte> bytes;
  Patch patch;
};

TEST_P(StridedCopyTest, CopiesEveryLayout) {
  std::minstd_rand random(1);
  for (int round = 0; round < 1500; ++round) {
    const int64_t size = 1 << random() % 4;
    const int64_t rows = 1 + random() % (round % 3 != 1 ? 150 : 4);
    const int64_t columns = 1 + random() % (round % 3 == 0 ? 9 : round % 3 == 1 ? 150 : 40);
    const int64_t step = std::array<int64_t, 8>{0, 1, 1, -1, 2, 3, 4, rows}[random() % 8];
    const int64_t pitch = std::array<int64_t, 4>{0, 1, columns, 700}[random() % 4];
    Memory from(rows, columns, pitch, step, size);
    std::ranges::generate(from.bytes, [&] { return static_cast<std::byte>(random()); });
    const bool turned = random() % 4 == 0;
    const int64_t gap = random() % 3 == 0 ? 5 : 0;
    Memory to(rows, columns, turned ? 1 : columns + gap, turned ? rows + gap : 1, size);
    std::vector<std::byte> want = to.bytes;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        std::memcpy(&want[(row * to.patch.row_stride + column * to.patch.column_stride) * size],
                    from.patch.data + (row * pitch + column * step) * size, size);
      }
    }
    CopyPatch(from.patch, to.patch, rows, columns, size);
    ASSERT_TRUE(to.bytes == want) << rows << " x " << columns << " of " << size << " bytes, "
                                  << pitch << " and " << step << " apart";
  }
}

}  // namespace
}  // namespace halfpipe::simd
