// The groups of kernels behind lane_kernels.h. Each group is compiled for every SIMD target, in a
// file of its own, and returns null for a kernel that it does not have.
#pragma once

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::simd {

// float_kernels.cc
LaneKernel FindFloatKernel(Op op, Form out, std::array<Form, 3> operands);
LaneKernel FindFloatLoadKernel(DType dtype);
LaneKernel FindFloatStoreKernel(DType dtype);

// integer_kernels.cc, which covers bool bytes too.
LaneKernel FindIntegerKernel(Op op, Form out, std::array<Form, 3> operands);
LaneKernel FindIntegerLoadKernel(DType dtype);
LaneKernel FindIntegerStoreKernel(DType dtype);
ReduceKernel FindIntegerReduceKernel(Op op, Form operand);

// reduce_kernels.cc
ReduceKernel FindFloatReduceKernel(Op op, Form operand);

}  // namespace halfpipe::simd
