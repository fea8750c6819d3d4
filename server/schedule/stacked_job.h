// Merges several jobs of one plan into one job, and splits that job's results again.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

// The jobs must have the same resident arguments. All outputs of the result are Delivery::kKeep.
absl::StatusOr<Job> StackJobs(std::span<const Job> jobs);

// A copy of the part of `stacked` that belongs to job number `index`.
absl::StatusOr<Tensor> Unstack(const TensorHandle& stacked, const TensorType& type, int index);

}  // namespace halfpipe
