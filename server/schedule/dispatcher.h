// The devices with their workers, and the choice of one for each job.
#pragma once

#include <deque>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/runtime/device.h"
#include "server/schedule/batcher.h"
#include "server/schedule/caller.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {

// Thread-safe.
class Dispatcher {
 public:
  struct Options {
    // Jobs that name no device run on a GPU, however small they are.
    bool gpu_only = false;
    int max_queue = 2048;
    Spinning spinning = Spinning::kFreely;
  };
  struct DeviceQueue {
    DeviceQueue(Device& device, const Options& options);

    Device& device;
    Batcher batcher;
    WorkerPool pool;
  };
  struct Placement {
    DeviceQueue* device_queue = nullptr;
    Device::Estimate estimate;
  };

  // The CPU is the first of `devices`, which outlive this.
  Dispatcher(std::span<const std::unique_ptr<Device>> devices, const Options& options);
  ~Dispatcher();

  DeviceQueue& cpu() { return device_queues_.front(); }
  std::deque<DeviceQueue>& device_queues() { return device_queues_; }
  // UNAVAILABLE once jobs that name no device have nowhere to run.
  absl::Status health() const;

  // The device that is expected to finish `job` first, among those that `wanted` allows. A GPU's
  // time includes downloading `download_bytes` of kept outputs to the host.
  absl::StatusOr<Placement> Place(const Job& job, double download_bytes, absl::string_view wanted,
                                  const Caller& caller);

 private:
  bool Allows(absl::string_view wanted, const DeviceQueue& device_queue) const;
  absl::Status NoDeviceError(absl::string_view wanted) const;

  const Options options_;
  std::deque<DeviceQueue> device_queues_;
};

}  // namespace halfpipe
