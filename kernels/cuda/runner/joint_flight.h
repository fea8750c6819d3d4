// The flights of several jobs as one: on one stream, in lockstep from weight to weight, and with
// one wait at the end.
#pragma once

#include <memory>
#include <vector>

#include "kernels/cuda/runner/flight.h"
#include "kernels/runtime/joint_pass.h"

namespace halfpipe::cuda {

// Null if the GPU has no room for all their jobs at once.
std::unique_ptr<JointPass> MakeJointFlight(Gpu& gpu, std::vector<Flight> flights);

}  // namespace halfpipe::cuda
