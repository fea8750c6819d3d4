// The tape: straight-line code in SSA form over f32 and i64 lanes, which is the body of every fused
// kernel.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe {

// The type of a lane's value.
constexpr DType LaneType(Lane lane) { return lane == Lane::kInteger ? DType::kI64 : DType::kF32; }

struct Instruction {
  enum class Kind : uint8_t {
    kConstant,  // LoopNest::constants[argument]
    kIota,      // the offset that LoopNest::accesses[argument] computes, as an integer
    kLoad,      // the element of `dtype` at LoopNest::accesses[argument]
    kGather,    // a kLoad at index operand 0 of Access::gathered; the index is bounds-checked
    // Whether operand 0 is in the key set (kernels/ops/key_set.h) that Access::gathered spans.
    kContains,
    // An element of a concat, from whichever of LoopNest::PartsAt(argument) has it in its window.
    // Each part has the type of its own buffer.
    kLoadParts,
    kApply,   // `op`
    kLookup,  // RoundedTable(op, dtype) of operand 0
    kReduce,  // operand 0 combined over its row by `op`
    kStore,   // writes operand 0 as `dtype` at LoopNest::accesses[argument], rounding if need be
    // These two connect the tape to the rest of its step.
    kReceive,  // the f32 value that the step computed for this element, such as a product's sum
    kYield,    // hands operand 0 to the step, as a score for a top-k or an element to sort
  };

  Kind kind = Kind::kConstant;
  Op op = Op::kAdd;
  DType dtype = DType::kF32;
  Lane lane = Lane::kFloat;  // of the result, or of what is stored
  // The value is the same along a whole row, so it is computed, or stored, once per row. Set only
  // in tapes with a kReduce.
  bool per_row = false;
  // The positions of earlier instructions, or -1 where unused.
  std::array<int, 3> operands = {-1, -1, -1};
  int argument = -1;

  // Whether `argument` is an index into LoopNest::accesses.
  bool has_access() const { return argument >= 0 && kind != Kind::kConstant; }

  friend bool operator==(const Instruction&, const Instruction&) = default;
};

// Each instruction defines one value. Shapes, strides and constants are arguments and live in the
// LoopNest, so one tape serves them all.
using Tape = std::vector<Instruction>;

}  // namespace halfpipe
