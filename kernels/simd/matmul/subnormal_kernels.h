// Microkernels for factors that are often subnormal. Intel cores take a microcode assist of about a
// hundred cycles for each multiply-add that meets one. These compute it in f64, where an f32 is
// never subnormal, and round it to the same bits.
#pragma once

#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::simd {

// In the place of Microkernels::on_panel. They are faster if both factors are known to come from
// 16-bit floats. Null on targets other than x86 with a fused multiply-add.
const Microkernels::ByVectors* SubnormalKernels(bool has_half_factors);

}  // namespace halfpipe::simd
