// Jobs from program text, for tests and benchmarks.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/testing/interpret.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

absl::StatusOr<Job> MakeJob(absl::string_view text, const NamedTensors& inputs,
                            Delivery delivery = Delivery::kKeep);

// Runs on as many threads as the device can use.
absl::StatusOr<NamedTensors> RunProgram(Device& device, absl::string_view text,
                                        const NamedTensors& inputs = {},
                                        Delivery delivery = Delivery::kKeep);

// Whole numbers from -`most` to `most`, whose sums are exact in any order.
Tensor RandomIntegers(const TensorType& type, uint64_t seed, int most = 3);
// Evenly spread from -1 to 1.
Tensor RandomReals(const TensorType& type, uint64_t seed);

}  // namespace halfpipe
