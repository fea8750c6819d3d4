// Rectangles of rows and columns, and ways to cut them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/base/arithmetic.h"

namespace halfpipe::cpu {

// The part size that cuts `total` into the fewest near-equal parts of at most about `most`, rounded
// up to a multiple of `step`.
constexpr int64_t EvenPart(int64_t total, int64_t most, int64_t step = 1) {
  return RoundUp(DivideUp(total, DivideUp(total, std::max(most, step))), step);
}

struct Rect {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;
};

// A range of elements in rows of `width`: the end of a row, whole rows, and the start of another.
// A part that the range lacks has no rows.
inline std::array<Rect, 3> RectsOf(int64_t begin, int64_t end, int64_t width) {
  const int64_t body = std::min(RoundUp(begin, width), end);
  const int64_t tail = std::max(end / width * width, body);
  return {Rect{begin / width, body > begin ? 1 : 0, begin % width, body - begin},
          Rect{body / width, (tail - body) / width, 0, width},
          Rect{tail / width, end > tail ? 1 : 0, 0, end - tail}};
}

// A rectangle cut into equal smaller ones, which are numbered row by row. Those at the far edges
// may be smaller.
struct Grid {
  Rect whole;
  int64_t cell_rows = 1;
  int64_t cell_columns = 1;

  int64_t across() const { return DivideUp(whole.columns, cell_columns); }
  int64_t size() const { return DivideUp(whole.rows, cell_rows) * across(); }
  Rect operator[](int64_t index) const {
    const int64_t row = index / across() * cell_rows;
    const int64_t column = index % across() * cell_columns;
    return {whole.row + row, std::min(cell_rows, whole.rows - row), whole.column + column,
            std::min(cell_columns, whole.columns - column)};
  }
};

}  // namespace halfpipe::cpu
