// SIMD loops over arrays of lanes, for the best instruction set that this machine has.
//
// Every loop touches exactly `count` elements, needs only their natural alignment, and gives an
// element the same bits wherever it stands in the array. `out` may alias an input if their elements
// have the same size, or, in a kernel from FindOpKernel(), if both have Form::kLanes.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe::simd {

// How an operand or a result is stored in memory.
enum class Form : uint8_t {
  kLanes,   // an array of f32 or i64
  kScalar,  // one f32 or i64 for all elements; operands only
  kF16,     // an array of 16-bit floats, widened or rounded in registers
  kBf16,
};

using LaneKernel = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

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

// Reduces each of `rows` consecutive rows of `length` >= 1 lanes to one lane of `out`, in an order
// that depends on `length` alone. Rounding error grows with `length`, so keep it to a few thousand.
//
// The order for floats: a row of up to kLongestSerialRow is reduced left to right. A longer row is
// read in vectors of ReductionLanes(length) lanes. While four vectors are left they go to four
// accumulators, which are then added as (0 + 1) + (2 + 3). Any other whole vectors follow, and then
// the leftover elements, in the highest lanes. Last, the upper half of the vector is added to the
// lower half until one lane is left.
inline constexpr int64_t kLongestSerialRow = 4;
int64_t ReductionLanes(int64_t length);
using ReduceKernel = void (*)(void* out, const void* lanes, int64_t rows, int64_t length);
// `op` is kAdd, kMaximum, kMinimum or one of their integer twins. A sum starts from +0.
ReduceKernel FindReduceKernel(Op op);

// The position of the first lane that is NaN or at least `bound`, or `count` if there is none.
int64_t SkipBelow(const float* lanes, int64_t count, float bound);

// The instruction set in use, as in "AVX2".
std::string InstructionSet();

}  // namespace halfpipe::simd
