// From several jobs of one plan to one job, and from its results back.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

// The jobs have the same resident arguments. The result keeps all its outputs.
absl::StatusOr<Job> StackJobs(std::span<const Job> jobs);

// A copy of the part of `stacked` that belongs to job number `index`.
absl::StatusOr<Tensor> Unstack(const TensorHandle& stacked, const TensorType& type, int index);

}  // namespace halfpipe
