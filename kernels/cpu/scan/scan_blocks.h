// How a scan goes through memory. A line is one row of the step: the elements that share a running
// total. If the results of neighbouring lines are adjacent, the tape runs on the transposed step,
// so that lines are the columns of its blocks. Otherwise they are the rows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/tape/tape_program.h"
#include "kernels/simd/scan/scan.h"

namespace halfpipe::cpu {

// A float sum starts a new chain at each multiple of this position, and adds the old one to its
// base. So the segments of a long line can be summed side by side.
inline constexpr int64_t kScanSegment = 4096;
// A sweep takes up to this many lines from start to end together.
inline constexpr int64_t kMostSweptLines = 2048;

struct ScanShape {
  // `across` is 0 if lines are rows. `lanes` is the most elements of a block.
  ScanShape(const TapeProgram& program, int64_t length, int64_t across, int64_t lanes)
      : length(length), across(across), plane_rows(program.frame.plane_rows) {
    const int64_t least_rows = std::max(program.good_rows, down_columns() ? simd::kScanGroup : 1);
    const int64_t most_length =
        down_columns() ? std::min(std::max(lanes / across, least_rows), program.block_rows)
                       : lanes / least_rows;
    block_length = length <= most_length
                       ? length
                       : std::max<int64_t>(std::bit_floor<uint64_t>(most_length), simd::kScanGroup);
    block_lines = lanes / block_length;
    if (!down_columns()) {
      block_lines = std::min(block_lines, program.block_rows);
    } else if (block_lines < across) {
      block_lines = std::bit_floor<uint64_t>(block_lines);
    } else if (has_whole_lines() && plane_rows > length) {
      block_lines = std::min(block_lines / across, program.block_rows / length) * across;
    } else {
      block_lines = across;
    }
  }

  bool down_columns() const { return across > 0; }
  bool has_whole_lines() const { return block_length == length; }

  int64_t length = 0;
  // The lines that lie side by side in one matrix.
  int64_t across = 0;
  int64_t plane_rows = 0;
  // A block has whole lines, or a power of two of their positions. It may hold several matrices.
  int64_t block_length = 0;
  int64_t block_lines = 0;
};

// Goes through the blocks of a tile, whose rows are lines and whose columns are positions. Within a
// sweep, it finishes one range of positions for all lines before the next.
class ScanBlocks {
 public:
  ScanBlocks(const ScanShape& shape, const Rect& tile) : shape_(&shape), tile_(tile) {
    StartSweep(tile.row);
  }

  bool done() const { return sweep_.rows == 0; }
  // The sweep's lines, at the block's positions.
  const Rect& sweep() const { return sweep_; }
  // The block's first line, counted within the sweep.
  int64_t first_line() const { return first_line_; }
  bool ends_positions() const { return first_line_ + shape_->block_lines >= sweep_.rows; }

  // In the tape's frame. Empty once done.
  Rect block() const {
    const int64_t line = sweep_.row + first_line_;
    const int64_t lines = std::min(shape_->block_lines, sweep_.rows - first_line_);
    const int64_t across = shape_->across;
    if (across == 0) return {line, lines, sweep_.column, sweep_.columns};
    return {line / across * shape_->length + sweep_.column,
            DivideUp(lines, across) * sweep_.columns, line % across, std::min(lines, across)};
  }

  void Next() {
    if (!ends_positions()) {
      first_line_ += shape_->block_lines;
    } else if (sweep_.column + sweep_.columns < tile_.column + tile_.columns) {
      StartPositions(sweep_.column + sweep_.columns);
    } else {
      StartSweep(sweep_.row + sweep_.rows);
    }
  }

 private:
  void StartSweep(int64_t line) {
    const auto& [length, across, plane_rows, block_length, block_lines] = *shape_;
    const int64_t left = tile_.row + tile_.rows - line;
    sweep_.row = line;
    if (across == 0) {
      sweep_.rows = std::min({left, block_lines, plane_rows - line % plane_rows});
    } else if (block_lines > across && left >= across && line % across == 0) {
      sweep_.rows = std::min(left / across * across, block_lines);
    } else {
      sweep_.rows = std::min({left, across - line % across, kMostSweptLines});
    }
    StartPositions(tile_.column);
  }

  void StartPositions(int64_t position) {
    first_line_ = 0;
    sweep_.column = position;
    sweep_.columns = std::min(shape_->block_length, tile_.column + tile_.columns - position);
  }

  const ScanShape* shape_;
  Rect tile_;
  Rect sweep_;
  int64_t first_line_ = 0;
};

}  // namespace halfpipe::cpu
