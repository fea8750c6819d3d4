// The devices with their workers, and the choice of one for each job.
#pragma once

#include <deque>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/device/device.h"
#include "server/schedule/request.h"
#include "server/schedule/tasks.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {

// Thread-safe.
class Dispatcher {
 public:
  struct Options {
    // Jobs that name no device run on a GPU, however small they are.
    bool gpu_only = false;
    int max_queue = 2048;
    // A CPU job of at most this long runs on the thread that launches it, as worker 0, since
    // handing it over would take longer.
    double inline_seconds = 20e-6;
  };
  struct Lane {
    Lane(Device& device, int max_queue);

    Device& device;
    WorkerPool pool;
  };
  struct Placement {
    Lane* lane = nullptr;
    Device::Estimate estimate;
  };

  // The CPU is the first of `devices`, which outlive this.
  Dispatcher(std::span<const std::unique_ptr<Device>> devices, const Options& options);
  ~Dispatcher();

  Lane& cpu() { return lanes_.front(); }
  std::deque<Lane>& lanes() { return lanes_; }
  // UNAVAILABLE once jobs that name no device have nowhere to run.
  absl::Status health() const;

  // The device that should finish `job` first, among those that `wanted` allows. `reply_bytes`
  // of its kept outputs must then come to the host.
  absl::StatusOr<Placement> Place(const Job& job, double reply_bytes, absl::string_view wanted, const Caller& caller);
  // Runs `task`, which is for `job` on `lane`, now or later. If it fails, the task never finishes.
  //
  // Every job passes through here with its plan and arguments in view, so this is the place to
  // merge it with a queued one.
  absl::Status Launch(const Job& job, Lane& lane, const std::shared_ptr<JobTask>& task,
                      const Ticket& ticket);

 private:
  bool Allows(absl::string_view wanted, const Lane& lane) const;
  absl::Status NoDeviceError(absl::string_view wanted) const;
  bool RunsInline(const Job& job, const Lane& lane, double seconds) const;

  const Options options_;
  std::deque<Lane> lanes_;
};

}  // namespace halfpipe
