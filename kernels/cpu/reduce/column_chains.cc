#include "kernels/cpu/reduce/column_chains.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "kernels/compiler/plan/tape.h"

namespace halfpipe::cpu {

ColumnLoops::ColumnLoops(Op op, DType operand)
    : start(simd::FindLoadKernel(operand)),
      add(simd::FindOpKernel(op, simd::Form::kLanes, {simd::Form::kLanes, simd::FormOf(operand)})),
      join(simd::FindOpKernel(op, simd::Form::kLanes, {})),
      of_operands(simd::FindColumnKernel(op, simd::FormOf(operand))),
      of_lanes(simd::FindColumnKernel(op, simd::Form::kLanes)),
      op(op),
      lane_bytes(SizeOf(LaneType(LaneOf(operand)))) {}

void ListChainBlocks(const Rect& area, int64_t most_rows, int64_t plane_rows,
                     std::vector<Rect>& blocks) {
  most_rows = static_cast<int64_t>(std::bit_floor<uint64_t>(most_rows));
  const auto add = [&](int64_t begin, int64_t end) {
    for (int64_t row = area.row + begin; row < area.row + end; row += blocks.back().rows) {
      const int64_t rows =
          std::min({most_rows, area.row + end - row, plane_rows - row % plane_rows});
      blocks.push_back({row, rows, area.column, area.columns});
    }
  };
  const int64_t chains = simd::ReductionChains();
  const int64_t reordered = most_rows < chains ? area.rows & -chains : 0;
  for (int64_t chain = 0; chain < std::min(chains, reordered); chain += most_rows) {
    for (int64_t row = chain; row < reordered; row += chains) add(row, row + most_rows);
  }
  add(reordered, area.rows);
}

void ColumnChains::Add(const Rect& block, BlockRunner& runner, int result,
                       simd::CacheLines prefetch) const {
  const bool is_dense = runner.IsDense(result);
  const std::byte* const* addresses = is_dense ? nullptr : runner.RowsOf(result).data();
  for (int64_t done = 0, run = 0; done < block.rows; done += run) {
    const int64_t row = block.row - area_.row + done;
    const int64_t chain = row & (chains_ - 1);
    const bool is_left_over = row >= chained();
    std::byte* to = Row(is_left_over && row >= chains_ ? chains_ + chain : chain);
    const std::byte* from = is_dense ? runner.result(result).Row(done) : addresses[done];
    run = is_dense ? std::min(chains_ - chain, block.rows - done) : 1;
    const simd::Traffic traffic{simd::TakeShare(prefetch, run, block.rows - done)};
    if (is_left_over || row < chains_) {
      loops_.start(to, from, nullptr, nullptr, run * area_.columns, traffic);
    } else {
      loops_.add(to, to, from, nullptr, run * area_.columns, traffic);
    }
  }
}

void ColumnChains::Finish(std::byte* out) const {
  std::array<const std::byte*, kMostRows> rows;
  int64_t count = std::min(chained(), chains_) + area_.rows - chained();
  // Without vectors there are only four chains, which alone would pass for a short row.
  if (count <= simd::kLongestSerialRow && area_.rows > count) {
    loops_.join(Row(0), Row(0), Row(1), nullptr, area_.columns);
    loops_.join(Row(1), Row(2), Row(3), nullptr, area_.columns);
    count = 2;
  }
  for (int64_t row = 0; row < count; ++row) rows[row] = Row(row);
  loops_.of_lanes(out, std::span(rows).first(count), area_.columns);
}

}  // namespace halfpipe::cpu
