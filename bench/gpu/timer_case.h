// One program that gpu-timer times, with its inputs.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

class TimerCase {
 public:
  // "PROGRAM with NAME=VALUE; ...". A value is an expression, or a type such as f16[64, 128], which
  // stands for noise that is evenly spread from -1 to 1.
  static absl::StatusOr<TimerCase> Parse(absl::string_view text);

  // The plans of the inputs and of the program.
  std::vector<const Plan*> plans() const;
  // Computes the inputs on `device`, and returns the program's job with them as resident tensors.
  absl::StatusOr<Job> MakeResident(Device& device) const;

 private:
  std::map<std::string, Job> inputs_;
  Job job_;
};

// Runs the job in this thread, and leaves its outputs wherever the device does.
absl::StatusOr<std::vector<TensorHandle>> RunAndKeepAll(Device& device, const Job& job);

// Every `stride`th element of an output.
struct Sample {
  int64_t stride = 1;
  std::vector<double> values;
};
absl::StatusOr<Sample> TakeSample(Device& device, const TensorHandle& output);

}  // namespace halfpipe::cuda
