#include "kernels/simd/lanes/lane_kernels.h"

#include <array>
#include <cstdint>
#include <string>

#include "hwy/targets.h"
#include "kernels/simd/lanes/families.h"

namespace halfpipe::simd {

LaneKernel FindOpKernel(Op op, Form out, std::array<Form, 3> operands) {
  const LaneKernel kernel = FindFloatKernel(op, out, operands);
  return kernel != nullptr ? kernel : FindIntegerKernel(op, out, operands);
}

LaneKernel FindLoadKernel(DType dtype) {
  return IsFloat(dtype) ? FindFloatLoadKernel(dtype) : FindIntegerLoadKernel(dtype);
}

LaneKernel FindStoreKernel(DType dtype) {
  return IsFloat(dtype) ? FindFloatStoreKernel(dtype) : FindIntegerStoreKernel(dtype);
}

ReduceKernel FindReduceKernel(Op op, Form operand) {
  const ReduceKernel kernel = FindFloatReduceKernel(op, operand);
  return kernel != nullptr ? kernel : FindIntegerReduceKernel(op, operand);
}

std::string InstructionSet() {
  // Highway gives better targets lower bits, so the lowest set bit is the target in use.
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);
}

}  // namespace halfpipe::simd
