// What a job will need and share on the CPU, worked out before it runs.
#pragma once

#include <cstdint>

#include "kernels/cpu/lowering.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

// Null unless the weight is resident, and the product would gain from sharing it.
const Storage* SharedStorage(const Job& job, const WeightRead& read);

// Fills in the members of `estimate` that are about cohorts.
void EstimateSharing(const Job& job, const LoweredPlan& lowered, Device::Estimate& estimate);

// The most memory that the job's runner and its unsent pieces hold at once.
int64_t PeakBytes(const Job& job, const LoweredPlan& lowered);

}  // namespace halfpipe::cpu
