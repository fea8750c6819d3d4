// Runs programs on a device, for the CUDA tests.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe::cuda {

using Residents = std::map<std::string, TensorHandle>;

// The program must compile.
Job JobFor(absl::string_view program, NamedTensors inputs, const Residents& residents = {},
           Delivery delivery = Delivery::kStream);

// The same steps in as many stages as they would have if the tensors were large.
Job InManyStages(Job job);

// Runs the job in this thread, and leaves its first output wherever the device does.
absl::StatusOr<TensorHandle> RunAndKeep(Device& device, Job job);

// In the order of Plan::outputs. Those that are kept stay on the device, and are left empty.
using Outputs = absl::StatusOr<std::vector<Tensor>>;
// Runs the jobs as one cohort, in this thread.
std::vector<Outputs> RunAsCohort(Device& device, std::span<const Job> jobs);

enum class Zeros : uint8_t { kAlike, kSigned };

// Empty if the device gives what the interpreter does.
std::string DifferenceOn(Device& device, absl::string_view program, const NamedTensors& inputs = {},
                         Zeros zeros = Zeros::kAlike);
// The first float that is not SameFloat(), in tensors of one type.
std::string FirstSignedDifference(const Tensor& got, const Tensor& want);

}  // namespace halfpipe::cuda
