// The sizes and the scratch that all strategies share.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/cpu/matmul/strategy.h"

namespace halfpipe::cpu {

// How many f32s one core's data caches hold.
struct CacheFloats {
  int64_t l1 = 0;
  int64_t l2 = 0;
};
const CacheFloats& Caches();

// The columns that the widest microkernel covers.
int64_t PanelColumns();

// Whether each product's operands fit L1 together. Setting up any other strategy's loops would then
// take longer than running them.
bool IsBatchOfSmallProducts(const Batch& shape);

// Tiles that are whole panels wide and whose sums fit L2. Each strategy starts from it.
Tiling PanelTiling();

// Thread-local scratch for packed operands, valid until this thread's next call.
absl::StatusOr<float*> PackingScratch(int64_t floats);

}  // namespace halfpipe::cpu
