// A job's wait for its kernels to be compiled and loaded.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Has at most one request in the loader's queue for each compile thread. So a job alone uses all
// the threads, and several jobs take turns. Destroying it withdraws the requests that have not
// begun. Not thread-safe.
class KernelWait {
 public:
  // Both arguments must outlive it.
  KernelWait(Gpu& gpu, std::span<const std::string> sources) : gpu_(gpu), unrequested_(sources) {}

  // Requests more kernels, and waits for them for at most `patience`. Fails if one of them does.
  absl::StatusOr<Runner::Readiness> Await(std::chrono::milliseconds patience);

 private:
  Gpu& gpu_;
  std::span<const std::string> unrequested_;
  std::vector<std::shared_ptr<const KernelLoader::Request>> loading_;
};

}  // namespace halfpipe::cuda
