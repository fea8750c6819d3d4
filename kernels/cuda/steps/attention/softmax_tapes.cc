#include "kernels/cuda/steps/attention/softmax_tapes.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "kernels/base/mutex.h"

namespace halfpipe::cuda {
namespace {

// Each method appends an instruction and returns its position.
class TapeWriter {
 public:
  using enum Instruction::Kind;

  int Constant(int index) {
    return Append({.kind = kConstant, .per_row = true, .argument = index});
  }
  int Iota(int view) {
    return Append({.kind = kIota, .dtype = DType::kI64, .lane = Lane::kInteger, .argument = view});
  }
  int Load(int view, DType dtype = DType::kF32) {
    return Append({.kind = kLoad, .dtype = dtype, .argument = view});
  }
  int Apply(Op op, int a, int b = -1, int c = -1) {
    const std::array operands = {a, b, c};
    const bool per_row = std::ranges::all_of(
        operands, [&](int operand) { return operand < 0 || tape_[operand].per_row; });
    return Append({.kind = kApply, .op = op, .per_row = per_row, .operands = operands});
  }
  int Reduce(Op op, int value) {
    return Append({.kind = kReduce, .op = op, .per_row = true, .operands = {value, -1, -1}});
  }
  int Store(int view, int value) {
    return Append({.kind = kStore,
                   .per_row = tape_[value].per_row,
                   .operands = {value, -1, -1},
                   .argument = view});
  }

  TapeKernel Finish(int rank) && { return MakeTapeKernel(std::move(tape_), rank, /*row_rank=*/1); }

 private:
  int Append(const Instruction& instruction) {
    tape_.push_back(instruction);
    return static_cast<int>(tape_.size()) - 1;
  }

  Tape tape_;
};

TapeKernel MakeWeigh(int rank, std::optional<DType> mask, bool causal) {
  enum { kDots, kMask, kKey, kLastKey, kWeights, kHighest, kWeight };
  enum { kScale, kHidden, kLowest };
  TapeWriter tape;
  const int dot = tape.Load(kDots);
  int score = tape.Apply(Op::kMultiply, dot, tape.Constant(kScale));
  const auto hide_unless = [&](int visible) {
    score = tape.Apply(Op::kWhere, visible, score, tape.Constant(kHidden));
  };
  if (mask == DType::kBool) {
    hide_unless(tape.Load(kMask, *mask));
  } else if (mask) {
    score = tape.Apply(Op::kAdd, score, tape.Load(kMask, *mask));
  }
  if (causal) {
    const int key = tape.Iota(kKey);
    hide_unless(tape.Apply(Op::kIntLessEqual, key, tape.Iota(kLastKey)));
  }
  const int of_scores = tape.Reduce(Op::kMaximum, score);
  const int highest = tape.Apply(Op::kMaximum, of_scores, tape.Constant(kLowest));
  const int weight = tape.Apply(Op::kExp, tape.Apply(Op::kSubtract, score, highest));
  tape.Store(kWeights, weight);
  tape.Store(kHighest, highest);
  tape.Store(kWeight, tape.Reduce(Op::kAdd, weight));
  return std::move(tape).Finish(rank);
}

// Views 0 to 3 are a highest score and a sum under it, and another such pair.
TapeKernel MakeMerge(int rank, bool stores_highest) {
  TapeWriter tape;
  const std::array loaded = {tape.Load(0), tape.Load(1), tape.Load(2), tape.Load(3)};
  const int highest = tape.Apply(Op::kMaximum, loaded[0], loaded[2]);
  const auto rescaled = [&](int own_highest, int sum) {
    const int factor = tape.Apply(Op::kExp, tape.Apply(Op::kSubtract, own_highest, highest));
    return tape.Apply(Op::kMultiply, sum, factor);
  };
  const int first = rescaled(loaded[0], loaded[1]);
  const int sum = tape.Apply(Op::kAdd, first, rescaled(loaded[2], loaded[3]));
  if (stores_highest) tape.Store(4, highest);
  tape.Store(stores_highest ? 5 : 4, sum);
  return std::move(tape).Finish(rank);
}

TapeKernel MakeNormalize(int rank) {
  TapeWriter tape;
  const int weight = tape.Load(0);
  const int values = tape.Load(1);
  const int divisor = tape.Apply(Op::kAdd, weight, tape.Apply(Op::kNot, weight));
  tape.Store(2, tape.Apply(Op::kDivide, values, divisor));
  return std::move(tape).Finish(rank);
}

// There are a few dozen keys at most.
struct MadeSoftmaxTapes {
  Mutex mutex;
  std::map<std::tuple<int, std::optional<DType>, bool>, SoftmaxTapes> tapes ABSL_GUARDED_BY(mutex);
};

}  // namespace

const SoftmaxTapes& SoftmaxTapes::For(int rank, std::optional<DType> mask, bool causal) {
  static auto* const made = new MadeSoftmaxTapes;
  const MutexLock lock(made->mutex);
  const std::tuple key(rank, mask, causal);
  if (const auto found = made->tapes.find(key); found != made->tapes.end()) return found->second;
  return made->tapes[key] = {MakeWeigh(rank, mask, causal), MakeMerge(rank, true),
                             MakeMerge(rank, false), MakeNormalize(rank)};
}

std::array<Scalar, 3> SoftmaxTapes::ConstantsToWeigh(float scale) {
  using Limits = std::numeric_limits<float>;
  return {{{.real = scale}, {.real = -Limits::infinity()}, {.real = Limits::lowest()}}};
}

}  // namespace halfpipe::cuda
