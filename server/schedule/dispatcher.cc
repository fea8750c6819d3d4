#include "server/schedule/dispatcher.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/store/names.h"

namespace halfpipe {

Dispatcher::DeviceQueue::DeviceQueue(Device& device, const Options& options)
    : device(device),
      batcher(device),
      pool(absl::StrCat("hp-", device.description().name), device.description().parallelism,
           options.max_queue, options.spinning) {}

Dispatcher::Dispatcher(std::span<const std::unique_ptr<Device>> devices, const Options& options)
    : options_(options) {
  for (const std::unique_ptr<Device>& device : devices) {
    device_queues_.emplace_back(*device, options);
  }
}

Dispatcher::~Dispatcher() {
  // The CPU goes last, as the others' jobs may fall back to it.
  while (!device_queues_.empty()) device_queues_.pop_back();
}

bool Dispatcher::Allows(absl::string_view wanted, const DeviceQueue& device_queue) const {
  const bool is_gpu = &device_queue != &device_queues_.front();
  if (wanted.empty()) return is_gpu || !options_.gpu_only;
  return wanted == "cuda" ? is_gpu : wanted == device_queue.device.description().name;
}

absl::Status Dispatcher::health() const {
  const auto usable = [&](const DeviceQueue& device_queue) {
    return Allows("", device_queue) && device_queue.device.health().ok();
  };
  return std::ranges::any_of(device_queues_, usable) ? absl::OkStatus() : NoDeviceError("");
}

absl::Status Dispatcher::NoDeviceError(absl::string_view wanted) const {
  for (const DeviceQueue& device_queue : device_queues_) {
    if (Allows(wanted, device_queue)) {
      return absl::UnavailableError(
          absl::StrCat("the device ", device_queue.device.description().name,
                       " was lost: ", device_queue.device.health().message()));
    }
  }
  const auto name = [](std::string* out, const DeviceQueue& device_queue) {
    out->append(device_queue.device.description().name);
  };
  return absl::FailedPreconditionError(absl::StrCat("there is no device ", Quoted(wanted),
                                                    "; this server has ",
                                                    absl::StrJoin(device_queues_, ", ", name)));
}

absl::StatusOr<Dispatcher::Placement> Dispatcher::Place(const Job& job, double download_bytes,
                                                        absl::string_view wanted,
                                                        const Caller& caller) {
  Placement best;
  double best_finish = kNever;
  for (DeviceQueue& device_queue : device_queues_) {
    if (!Allows(wanted, device_queue) || !device_queue.device.health().ok()) continue;
    const Placement placement{&device_queue, device_queue.device.EstimateJob(job)};
    const double seconds = placement.estimate.seconds;
    if (device_queues_.size() == 1) return placement;
    double finish = seconds + device_queue.pool.ExpectedWait({caller.client, seconds});
    // A GPU's estimate does not include downloading the kept outputs.
    if (&device_queue != &cpu()) finish += download_bytes / kDownloadBytesPerSecond;
    if (best.device_queue == nullptr || finish < best_finish) {
      best = placement;
      best_finish = finish;
    }
  }
  if (best.device_queue == nullptr) return NoDeviceError(wanted);
  for (DeviceQueue& other : device_queues_) {
    if (&other != best.device_queue && Allows(wanted, other)) other.device.NotePassedOver(job);
  }
  return best;
}

}  // namespace halfpipe
