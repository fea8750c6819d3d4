#include "kernels/cpu/reduce/column_chains.h"

#include <algorithm>
#include <array>
#include <span>

#include "kernels/compiler/plan/tape.h"

namespace halfpipe::cpu {

ColumnLoops::ColumnLoops(Op op, DType operand)
    : start(simd::FindLoadKernel(operand)),
      add(simd::FindOpKernel(op, simd::Form::kLanes, {simd::Form::kLanes, simd::FormOf(operand)})),
      join(simd::FindOpKernel(op, simd::Form::kLanes, {})),
      of_operands(simd::FindColumnKernel(op, simd::FormOf(operand))),
      of_lanes(simd::FindColumnKernel(op, simd::Form::kLanes)),
      several(LaneOf(operand) == Lane::kFloat ? simd::FindRunKernel() : nullptr),
      op(op),
      form(simd::FormOf(operand)),
      lane_bytes(SizeOf(LaneType(LaneOf(operand)))) {}

int64_t ColumnChains::AddSeveralRounds(const Rect& block, Strip rows, bool is_dense) const {
  const int64_t first = block.row - area_.row;
  if (loops_.several == nullptr || first % chains_ != 0) return 0;
  const int64_t rounds = (std::min(first + block.rows, chained()) - first) / chains_;
  const int64_t chains_at_once = is_dense ? chains_ : 1;
  int64_t round = 0;
  while (rounds - round >= 2) {
    const bool starts = first + round == 0;
    const int64_t taken =
        std::min<int64_t>(rounds - round, simd::Run::kMostOperands - (starts ? 0 : 1));
    simd::Run run{.first = starts ? loops_.form : simd::Form::kLanes,
                  .length = static_cast<uint8_t>(starts ? taken - 1 : taken)};
    run.links.fill({.op = loops_.op, .forms = {loops_.form}});
    for (int64_t chain = 0; chain < chains_; chain += chains_at_once) {
      std::array<const void*, simd::Run::kMostOperands> operands = {Row(chain)};
      for (int64_t i = 0; i < taken; ++i)
        operands[starts ? i : i + 1] = rows.Row((round + i) * chains_ + chain);
      loops_.several(Row(chain), run, operands.data(), chains_at_once * area_.columns);
    }
    round += taken;
  }
  return round * chains_;
}

void ColumnChains::Add(const Rect& block, BlockRunner& runner, int result,
                       simd::CacheLines prefetch) const {
  const bool is_dense = runner.IsDense(result);
  const std::byte* const* addresses = is_dense ? nullptr : runner.RowsOf(result).data();
  int64_t done =
      runner.has_lent_rows() ? 0 : AddSeveralRounds(block, runner.result(result), is_dense);
  for (int64_t run = 0; done < block.rows; done += run) {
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
