// Correctly rounded results for every 16-bit input.
#pragma once

#include <cstdint>

#include "halfpipe/dtype.h"
#include "kernels/ops/op.h"

namespace halfpipe {

// One entry of padding keeps a 32-bit gather of the last 16-bit entry in bounds.
inline constexpr int kRoundedTableEntries = 65536 + 1;

// Maps the bits of an f16 or bf16 input to the bits of the result. Built at first use and never
// freed. Thread-safe.
const uint16_t* RoundedTable(Op function, DType dtype);

}  // namespace halfpipe
