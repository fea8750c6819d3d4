// SIMD loops over arrays of lanes, for the best instruction set that this machine has.
//
// Every loop touches exactly `count` elements, needs only their natural alignment, and gives an
// element the same bits wherever it stands in the array. `out` may be one of the inputs if
// their elements have the same size, or if both are lanes of an operation.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe::simd {

// How a loop finds an operand or leaves its result.
enum class Form : uint8_t {
  kLanes,   // an array of f32 or i64
  kScalar,  // one f32 or i64 for all elements; operands only
  kF16,     // an array of 16-bit floats, widened or rounded in registers
  kBf16,
};

using LaneKernel = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// Never null if all forms are kLanes. Other forms exist where they pay. Forms past the
// operation's arity are kLanes.
LaneKernel FindOpKernel(Op op, Form out, std::array<Form, 3> operands);

// Replaces each element of `a` by its entry in the RoundedTable `b`. Each form is kLanes, which
// holds values of `dtype`, or that of `dtype`.
LaneKernel FindLookupKernel(DType dtype, Form out, Form in);

// From consecutive elements `a` of `dtype` to lanes. Any bool byte but 0 is true.
LaneKernel FindLoadKernel(DType dtype);
// From lanes `a` to consecutive elements of `dtype`, rounding or wrapping.
LaneKernel FindStoreKernel(DType dtype);

// Combines each of `rows` consecutive rows of `length` >= 1 lanes into one lane of `out`, in an
// order that depends on `length` alone. Rounding errors grow with it, so it should be a few
// thousand at most.
//
// Floats in rows of up to kLongestSerialRow go one by one. Other rows go in vectors of
// ReductionLanes(): four chains side by side while there are four vectors left, which are then
// joined as (0 + 1) + (2 + 3); whole vectors; and the rest, in the last lanes. Then the upper half
// of the lanes joins the lower, until one is left.
inline constexpr int64_t kLongestSerialRow = 4;
int64_t ReductionLanes(int64_t length);
using ReduceKernel = void (*)(void* out, const void* lanes, int64_t rows, int64_t length);
// `op` is kAdd, kMaximum, kMinimum or one of their integer twins. A sum starts from +0.
ReduceKernel FindReduceKernel(Op op);

// The position of the first lane that is not below `bound`, as a NaN never is, or else `count`.
int64_t SkipBelow(const float* lanes, int64_t count, float bound);

// The instruction set in use, as in "AVX2".
std::string InstructionSet();

}  // namespace halfpipe::simd
