// SIMD loops over arrays of lanes, for the best instruction set that this machine has.
//
// Every loop touches exactly `count` elements, needs only their natural alignment, and gives an
// element the same bits wherever it stands in the array. `out` may alias an input if their elements
// have the same size.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"
#include "kernels/simd/traffic.h"

namespace halfpipe::simd {

// How an operand or a result is stored in memory.
enum class Form : uint8_t {
  kLanes,   // an array of f32 or i64
  kScalar,  // one f32 or i64 for all elements; operands only
  kF16,     // an array of 16-bit floats, widened or rounded in registers
  kBf16,
  kI32,   // an array of i32; a result wraps. Beside one, a kScalar i64 must fit i32.
  kBool,  // an array of bytes, of which any but 0 is true; a result is 0 or 1
  kByte,  // an array of u8 or i8, which only conversions read and write
};

// The form in which a loop reads or writes elements of `dtype` where they are.
constexpr Form FormOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return Form::kF16;
    case DType::kBf16:
      return Form::kBf16;
    case DType::kI32:
      return Form::kI32;
    case DType::kBool:
      return Form::kBool;
    case DType::kU8:
    case DType::kI8:
      return Form::kByte;
    case DType::kF32:
    case DType::kI64:
      break;
  }
  return Form::kLanes;
}

// Whether the operands and the result are all bools, so that the operation can run on bytes.
constexpr bool IsLogicOp(Op op) { return !InfoOf(op).involves('f') && !InfoOf(op).involves('i'); }

// Its parameters are the result, three operands and the count.
using LaneKernel = LoopPointer<void*, const void*, const void*, const void*, int64_t>;

// Never null if all forms are kLanes. Other combinations exist only where they are worth their
// compile time (see variants.h), and are otherwise null. Pass kLanes for unused operands.
LaneKernel FindOpKernel(Op op, Form out, std::array<Form, 3> operands);

// Replaces each element of `a` by its entry in the RoundedTable `b`. Each form is either the 16-bit
// form of `dtype`, or kLanes holding values that are exact in `dtype`.
LaneKernel FindLookupKernel(DType dtype, Form out, Form in);

// From consecutive elements `a` of `dtype` to lanes. Any bool byte but 0 is true.
LaneKernel FindLoadKernel(DType dtype);
// From lanes `a` to consecutive elements of `dtype`, rounding or wrapping.
LaneKernel FindStoreKernel(DType dtype);

// Writes first, first + step, and so on, as i32 or i64.
void WriteSequence(void* out, DType dtype, int64_t first, int64_t step, int64_t count);

// Reduces each of `rows` consecutive rows of `length` >= 1 lanes to one lane of `out`, in an order
// that depends on `length` alone. Rounding error grows with `length`, so keep it to a few thousand.
//
// The order for floats: a row of up to kLongestSerialRow is reduced left to right. A longer row is
// read in vectors of ReductionLanes(length) lanes. While four vectors are left they go to four
// accumulators, which are then added as (0 + 1) + (2 + 3). Any other whole vectors follow, and then
// the leftover elements, in the highest lanes. Last, the upper half of the vector is added to the
// lower half until one lane is left. Every NaN that a maximum or minimum gives has the same bits.
inline constexpr int64_t kLongestSerialRow = 4;
int64_t ReductionLanes(int64_t length);
// Its parameters are `out`, the operand, `rows` and `length`.
using ReduceKernel = LoopPointer<void*, const void*, int64_t, int64_t>;
// `op` is kAdd, kMaximum, kMinimum or one of their integer twins. A sum starts from +0. Null unless
// `operand` is kLanes, or a narrower array of numbers of the same kind.
ReduceKernel FindReduceKernel(Op op, Form operand = Form::kLanes);
// The same for floats, with each element first put through `before`. Null but for the two that
// norms use: a sum of squares, for which `before` is kMultiply, and a maximum of kAbs.
ReduceKernel FindReduceKernel(Op op, Form operand, Op before);

// Reduces each of `width` columns to one lane of `out`, with the bits that a ReduceKernel gives for
// a row. Its parameters are `out`, the address of each row, and `width`. There are fewer rows than
// twice ReductionChains(), and none overlaps `out`.
using ColumnKernel = LoopPointer<void*, std::span<const std::byte* const>, int64_t>;
// Null for kI32 too.
ColumnKernel FindColumnKernel(Op op, Form operand);
// The lanes of all four accumulators.
inline int64_t ReductionChains() { return 4 * ReductionLanes(kMaxElements); }

// The instruction set in use, as in "AVX2".
std::string InstructionSet();

}  // namespace halfpipe::simd
