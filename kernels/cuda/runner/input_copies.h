// The copies on a GPU of one job's arguments, which outlive the job.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Its references keep the copies from being evicted.
class InputCopies {
 public:
  // `device` is the key under which a Storage keeps its copy on `gpu`.
  InputCopies(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job);

  // Uploads what is missing of each resident argument. Gives up, until it is called again, if
  // another job's upload of one takes longer than `patience`.
  absl::StatusOr<Runner::Readiness> Bring(std::chrono::milliseconds patience);

  // Null unless the buffer is an argument that has a copy with all its rows.
  const GpuCopy* Find(BufferId id) const {
    return id < std::ssize(whole_) ? whole_[id].get() : nullptr;
  }

 private:
  bool StaysOnGpu(BufferId id) const;
  bool HoldCopy(BufferId id);
  absl::Status CatchUp(BufferId id);
  absl::StatusOr<std::shared_ptr<GpuCopy>> CopyWithRoom(Storage& storage, int64_t bytes,
                                                        Storage::Replica& old);

  const std::shared_ptr<Gpu> gpu_;
  const Device& device_;
  const Job& job_;
  const Plan& plan_;
  // By argument.
  std::vector<std::shared_ptr<GpuCopy>> whole_;
  std::vector<std::shared_ptr<GpuCopy>> lagging_;  // lack some rows, until Bring() is done
};

}  // namespace halfpipe::cuda
