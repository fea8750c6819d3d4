#include "server/schedule/dispatcher.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/store/names.h"

namespace halfpipe {

Dispatcher::Lane::Lane(Device& device, int max_queue)
    : device(device),
      pool(absl::StrCat("hp-", device.description().name), device.description().parallelism,
           max_queue) {}

Dispatcher::Dispatcher(std::span<const std::unique_ptr<Device>> devices, const Options& options)
    : options_(options), coalescer_(*devices.front()) {
  for (const std::unique_ptr<Device>& device : devices) {
    lanes_.emplace_back(*device, options.max_queue);
  }
}

Dispatcher::~Dispatcher() {
  // The CPU goes last, as the others' jobs may fall back to it.
  while (!lanes_.empty()) lanes_.pop_back();
}

bool Dispatcher::Allows(absl::string_view wanted, const Lane& lane) const {
  const bool is_gpu = &lane != &lanes_.front();
  if (wanted.empty()) return is_gpu || !options_.gpu_only;
  return wanted == "cuda" ? is_gpu : wanted == lane.device.description().name;
}

absl::Status Dispatcher::health() const {
  const auto usable = [&](const Lane& lane) {
    return Allows("", lane) && lane.device.health().ok();
  };
  return std::ranges::any_of(lanes_, usable) ? absl::OkStatus() : NoDeviceError("");
}

absl::Status Dispatcher::NoDeviceError(absl::string_view wanted) const {
  for (const Lane& lane : lanes_) {
    if (Allows(wanted, lane)) {
      return absl::UnavailableError(absl::StrCat("the device ", lane.device.description().name,
                                                 " was lost: ", lane.device.health().message()));
    }
  }
  const auto name = [](std::string* out, const Lane& lane) {
    out->append(lane.device.description().name);
  };
  return absl::FailedPreconditionError(absl::StrCat("there is no device ", Quoted(wanted),
                                                    "; this server has ",
                                                    absl::StrJoin(lanes_, ", ", name)));
}

absl::StatusOr<Dispatcher::Placement> Dispatcher::Place(const Job& job, double download_bytes,
                                                        absl::string_view wanted,
                                                        const Caller& caller) {
  Placement best;
  double best_finish = kNever;
  for (Lane& lane : lanes_) {
    if (!Allows(wanted, lane) || !lane.device.health().ok()) continue;
    Placement placement{&lane, lane.device.EstimateJob(job)};
    if (&lane == &cpu() && Coalescer::Suits(job, placement.estimate)) {
      placement.coalescer = &coalescer_;
      placement.estimate.host_bytes += Coalescer::ExtraBytes(job);
    }
    const double seconds = placement.estimate.seconds;
    if (lanes_.size() == 1) return placement;
    double finish = seconds + lane.pool.ExpectedWait({caller.client, seconds});
    // A GPU's estimate leaves kept outputs where they are.
    if (&lane != &cpu()) finish += download_bytes / kDownloadBytesPerSecond;
    if (best.lane == nullptr || finish < best_finish) {
      best = placement;
      best_finish = finish;
    }
  }
  if (best.lane == nullptr) return NoDeviceError(wanted);
  return best;
}

}  // namespace halfpipe
