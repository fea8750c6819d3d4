// A linear program over lanes: the body of every fused kernel.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe {

struct Instruction {
  enum class Kind : uint8_t {
    kConstant,  // Step::constants[argument]
    kIota,      // the position that Step::accesses[argument] names, as an integer
    kLoad,      // the element of `dtype` at Step::accesses[argument]
    kGather,    // a kLoad moved by a checked index, operand 0
    kProduct,   // the f32 accumulator of Step::product
    kApply,     // `op`
    kLookup,    // RoundedTable(op, dtype) of operand 0
    kReduce,    // operand 0 combined over its row by `op`
    kStore,     // writes operand 0 as `dtype` at Step::accesses[argument], rounding if need be
    // Writes the Step::top_k best of operand 0 over its row: the values as `dtype` through
    // accesses[argument], and their positions as i64 through accesses[argument + 1]. Their last
    // stride steps through the ranks. It is the tape's last instruction and its only store.
    kTopK,
  };

  Kind kind = Kind::kConstant;
  Op op = Op::kAdd;
  DType dtype = DType::kF32;
  Lane lane = Lane::kFloat;  // of the result, or of what is stored
  // One value for a whole row; a store then writes once a row. Set only in tapes with a kReduce.
  bool per_row = false;
  // Earlier instructions, or -1.
  std::array<int, 3> operands = {-1, -1, -1};
  int argument = -1;

  friend bool operator==(const Instruction&, const Instruction&) = default;
};

// Each instruction defines one value. Shapes, strides and constants are arguments and live in the
// Step, so one tape serves them all.
using Tape = std::vector<Instruction>;

}  // namespace halfpipe
