// Checks a GPU's results against the CPU's at start-up.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/cuda/driver/fast_paths.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Within a relative tolerance or, without one, equal down to the sign of zero.
bool Agrees(double got, double want, std::optional<double> tolerance);

struct SelfCheck {
  absl::string_view what;
  // The specialized kernel that the job takes, if the GPU has no other. Empty for a general route.
  std::optional<FastPath> path;
  Job job;
  std::optional<double> tolerance;  // for Agrees()

  FastPaths paths() const { return path ? FastPaths{*path} : FastPaths(); }
  // Runs the job on both devices, and names the first result that differs.
  absl::Status Run(Device& gpu, Device& cpu) const;
};

// Runs one plan until its launches have become a graph, and that graph has been patched.
absl::Status CheckGraphs(Device& gpu, Device& cpu);

// `usual`, changed so that a GPU opens quickly, and takes these fast paths wherever it can and no
// others.
Tuning TuningToCheck(FastPaths paths, Tuning usual = {});

// One for each kind of general kernel, and then one for each fast path.
absl::StatusOr<std::vector<SelfCheck>> MakeSelfChecks();

}  // namespace halfpipe::cuda
