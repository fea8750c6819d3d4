#include "kernels/cpu/reduce/columnwise.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

// Reduces each column of `length` rows. It keeps an accumulator row for each vector lane of the
// row-wise reduction in lane_kernels.h, and combines them in the same order, so the bits are the
// same.
class Reduction {
 public:
  static int64_t FloatsNeeded(int64_t length, int64_t width) {
    return 4 * simd::ReductionLanes(length) * OddLinesOf(width);
  }

  Reduction(Op op, int64_t length, int64_t width, float* memory)
      : combine_(simd::FindOpKernel(op, simd::Form::kLanes, {})),
        is_sum_(op == Op::kAdd),
        length_(length),
        width_(width),
        lanes_(simd::ReductionLanes(length)),
        unrolled_(length > simd::kLongestSerialRow ? length - length % (4 * lanes_) : 0),
        chains_(memory) {
    const float extreme = op == Op::kMaximum ? -INFINITY : INFINITY;
    std::fill(chains_, Chain(unrolled_ > 0 ? 4 * lanes_ : lanes_), is_sum_ ? 0 : extreme);
  }

  // Accumulates `count` columns of row `index`, from column `first` on. Each column must get its
  // rows in order.
  void Add(int64_t index, int64_t first, const float* lanes, int64_t count) const {
    int64_t chain = index % (index < unrolled_ ? 4 * lanes_ : lanes_);
    if (index >= length_ - length_ % lanes_) chain = lanes_ - (length_ - index);
    combine_(Chain(chain) + first, Chain(chain) + first, lanes, nullptr, count);
    if (index + 1 != unrolled_) return;
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      Join(lane, lanes_ + lane, first, count);
      Join(2 * lanes_ + lane, 3 * lanes_ + lane, first, count);
      Join(lane, 2 * lanes_ + lane, first, count);
    }
  }

  const float* Finish() const {
    for (int64_t half = lanes_ / 2; half > 0; half /= 2) {
      for (int64_t lane = 0; lane < half; ++lane) Join(lane, half + lane, 0, width_);
    }
    if (!is_sum_)
      std::replace_if(chains_, chains_ + width_, [](float x) { return std::isnan(x); }, NAN);
    return chains_;
  }

 private:
  float* Chain(int64_t index) const { return chains_ + index * OddLinesOf(width_); }
  void Join(int64_t to, int64_t from, int64_t first, int64_t count) const {
    combine_(Chain(to) + first, Chain(to) + first, Chain(from) + first, nullptr, count);
  }

  simd::LaneKernel combine_;
  bool is_sum_;
  int64_t length_;
  int64_t width_;
  int64_t lanes_;     // the vector width of the row-wise reduction for this length
  int64_t unrolled_;  // the elements that its loop, unrolled four times, covers
  float* chains_;
};

// Only cheap tapes run columnwise, because tiles are large there, and per-row values are computed
// again for each element.
bool IsLight(const Tape& tape) {
  constexpr int kMostCost = 32;
  constexpr int kMostRowCost = 8;
  constexpr int kMostReductions = 4;  // each takes scratch that no budget counts
  int cost = 0;
  int row_cost = 0;
  int reductions = 0;
  for (const Instruction& instruction : tape) {
    if (instruction.kind == Kind::kReduce) {
      if (instruction.lane != Lane::kFloat) return false;
      ++reductions;
    }
    const bool applies = instruction.kind == Kind::kApply || instruction.kind == Kind::kLookup;
    cost += applies ? InfoOf(instruction.op).cost : 1;
    if (applies && instruction.per_row) row_cost += InfoOf(instruction.op).cost;
  }
  return cost <= kMostCost && row_cost <= kMostRowCost && reductions <= kMostReductions;
}

bool MostlyCrossesRows(const LoopNest& nest) {
  const size_t rank = nest.shape.size();
  int votes = 0;
  for (const Access& access : nest.accesses) {
    const Shape& strides = access.layout.strides;
    if (strides[rank - 2] == 1 && strides[rank - 1] > 1) ++votes;
    if (strides[rank - 2] > 1 && strides[rank - 1] == 1) --votes;
  }
  return votes > 0;
}

}  // namespace

bool RunsBetterColumnwise(const LoopNest& nest) {
  // A matrix that fits the cache is faster to transpose block by block than the accumulators are to
  // set up and combine.
  constexpr int64_t kLeastLength = 512;
  constexpr int64_t kLeastAcross = 128;
  constexpr int64_t kLeastElements = 1 << 19;
  const size_t rank = nest.shape.size();
  if (nest.row_rank != 1 || rank < 2) return false;
  const int64_t length = nest.shape[rank - 1];
  const int64_t across = nest.shape[rank - 2];
  return length >= kLeastLength && across >= kLeastAcross && length * across >= kLeastElements &&
         IsLight(nest.tape) && MostlyCrossesRows(nest);
}

LoopNest Transposed(const LoopNest& nest) {
  const size_t rank = nest.shape.size();
  LoopNest transposed = nest;
  std::swap(transposed.shape[rank - 2], transposed.shape[rank - 1]);
  for (Access& access : transposed.accesses) {
    std::swap(access.layout.strides[rank - 2], access.layout.strides[rank - 1]);
  }
  return transposed;
}

absl::Status RunColumnwise(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                           std::span<const Strip> supplied, std::span<const Op> ops,
                           absl::FunctionRef<void(int result, const float* lanes)> sink) {
  const int64_t reduction_floats = Reduction::FloatsNeeded(area.rows, area.columns);
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(float* room, scratch.Get<float>(std::ssize(ops) * reduction_floats +
                                                      std::ssize(supplied) * area.columns));
  std::vector<Reduction> reductions;
  for (const Op op : ops) {
    reductions.emplace_back(op, area.rows, area.columns, room);
    room += reduction_floats;
  }
  std::vector<Strip> transposed;
  for (const Strip& column : supplied) {
    transposed.push_back({reinterpret_cast<std::byte*>(room), 0});
    for (int64_t i = 0; i < area.columns; ++i) std::memcpy(room++, column.Row(i), sizeof(float));
  }
  HP_RETURN_IF_ERROR(
      RunTape(program, memory, area, transposed, [&](const Rect& block, int result, Strip lanes) {
        for (int64_t row = 0; row < block.rows; ++row) {
          reductions[result].Add(block.row + row - area.row, block.column - area.column,
                                 reinterpret_cast<const float*>(lanes.Row(row)), block.columns);
        }
      }));
  for (int result = 0; result < std::ssize(ops); ++result)
    sink(result, reductions[result].Finish());
  return absl::OkStatus();
}

}  // namespace halfpipe::cpu
