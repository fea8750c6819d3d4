// Jobs from program text, for tests and benchmarks.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/planner/tactics.h"
#include "kernels/compiler/testing/interpret.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

absl::StatusOr<Job> MakeJob(absl::string_view text, const NamedTensors& inputs,
                            Delivery delivery = Delivery::kKeep, const Tactics& tactics = {});

// `inputs` has a tensor for each binding of the plan.
Job MakeJob(std::shared_ptr<const Plan> plan, const NamedTensors& inputs,
            Delivery delivery = Delivery::kKeep);

// Both run on as many threads as the device can use.
absl::StatusOr<NamedTensors> RunJob(Device& device, const Job& job);
absl::StatusOr<NamedTensors> RunProgram(Device& device, absl::string_view text,
                                        const NamedTensors& inputs = {},
                                        Delivery delivery = Delivery::kKeep,
                                        const Tactics& tactics = {});

// A copy of a float tensor, with its first `most_groups` groups of such rows interleaved.
TensorHandle Interleaved(const Tensor& tensor, int64_t row_length,
                         int64_t most_groups = kMaxElements);

// Whole numbers from -`most` to `most`, whose sums are exact in any order.
Tensor RandomIntegers(const TensorType& type, uint64_t seed, int most = 3);
// Evenly spread from -1 to 1.
Tensor RandomReals(const TensorType& type, uint64_t seed);

// The error of an f32 result of `attention` over RandomReals(), if its weights are rounded to
// `weights`. That may change both their sum with the values and their total.
constexpr double AttentionTolerance(DType weights) {
  return 1e-5 + (weights == DType::kF16 ? 0x1p-10 : weights == DType::kBf16 ? 0x1p-7 : 0);
}

}  // namespace halfpipe
