#include "kernels/runtime/device.h"

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/runtime/errors.h"

namespace halfpipe {

bool Job::HoldsWhole(BufferId buffer) const {
  return !plan->buffers[buffer].band_local || Delivers(buffer, Delivery::kKeep);
}

bool Job::Delivers(BufferId buffer, Delivery delivery) const {
  if (!plan->buffers[buffer].is_output) return false;
  for (size_t output = 0; output < deliveries.size(); ++output) {
    if (plan->outputs[output].buffer == buffer && deliveries[output] == delivery) return true;
  }
  return false;
}

PlanCache::Lowering LoweringFor(std::span<const std::unique_ptr<Device>> devices) {
  return [devices](const Plan& plan, CompileMeter& meter) {
    for (const std::unique_ptr<Device>& device : devices)
      HP_RETURN_IF_ERROR(device->Lower(plan, meter));
    return absl::OkStatus();
  };
}

absl::Status IndexOutOfRange(int64_t index, int64_t limit) {
  return absl::OutOfRangeError(
      absl::StrCat("index ", index, " is out of range for an axis of size ", limit));
}

}  // namespace halfpipe
