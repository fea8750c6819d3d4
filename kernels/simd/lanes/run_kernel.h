// Fused runs: several float operations in a row, each on the result of the one before.
//
// A loop for each operation is bound by its stores to L1. This one loop instead keeps eight vectors
// in registers and takes them through all the operations, so the cost of choosing each is shared.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/simd/lanes/lane_kernels.h"

// clang-format off
#define HP_RUN_OPS(X)                                                              \
  X(Add) X(Subtract) X(Multiply) X(Divide) X(Maximum) X(Minimum) X(Negate) X(Abs)  \
  X(Relu) X(RoundToF16) X(RoundToBf16) X(Sqrt) X(Exp) X(Log) X(Tanh) X(Sigmoid)    \
  X(Silu) X(Gelu) X(GeluTanh) X(Equal) X(NotEqual) X(Less) X(LessEqual) X(And)     \
  X(Or) X(Where)
// clang-format on

namespace halfpipe::simd {

inline bool CanJoinRun(Op op) {
#define HP_OP_ID(Id) Op::k##Id,
  constexpr std::array kRunOps = {HP_RUN_OPS(HP_OP_ID)};
#undef HP_OP_ID
  return std::ranges::find(kRunOps, op) != kRunOps.end();
}

// Forms are those of floats. Only a link's may be kScalar.
struct Run {
  static constexpr size_t kMostLinks = 12;
  static constexpr size_t kMostOperands = 7;

  struct Link {
    // Which operand the running value is. Only kMultiply can take it as both.
    enum class Side : uint8_t { kFirst, kSecond, kThird, kBoth };

    Op op = Op::kAdd;
    Side side = Side::kFirst;
    // Of the other operands, which are the run's next ones.
    std::array<Form, 2> forms = {};
  };

  Form first = Form::kLanes;  // of operand 0, which the value starts as
  Form out = Form::kLanes;
  uint8_t length = 0;
  std::array<Link, kMostLinks> links;
};

// Its parameters are the result, the run, the addresses of its operands, and the count. It gives
// the bits that a LaneKernel for each operation would.
using RunKernel = LoopPointer<void*, const Run&, const void* const*, int64_t>;
// Null where vectors have under 8 lanes, since too few elements would share each choice.
RunKernel FindRunKernel();

}  // namespace halfpipe::simd
