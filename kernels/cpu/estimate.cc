#include "kernels/cpu/estimate.h"

#include <algorithm>

#include "kernels/cpu/matmul/joint_product.h"

namespace halfpipe::cpu {

const Storage* SharedStorage(const Job& job, const WeightRead& read) {
  const Job::Argument& argument = job.arguments[read.binding];
  const bool gains = read.rows <= kMostSharedRows && read.weight.depth <= kMostSharedDepth;
  return gains && argument.resident ? argument.handle.storage().get() : nullptr;
}

void EstimateSharing(const Job& job, const LoweredPlan& lowered, Device::Estimate& estimate) {
  // Smaller weights stay in L2 from one call to the next.
  constexpr int64_t kLeastElements = 512 << 10;
  // A job's other work holds up its cohort, so there must not be much more of that.
  constexpr double kLeastPartOfTime = 0.2;
  const Storage* largest = nullptr;
  int64_t most_elements = 0;
  int64_t most_rows = 0;
  double elements = 0;
  double seconds = 0;
  for (const LoweredWeight& weight : lowered.weights) {
    const Storage* storage = SharedStorage(job, weight.read);
    if (job.arguments[weight.read.binding].resident)
      most_rows = std::max(most_rows, weight.read.rows);
    if (storage == nullptr) continue;
    elements += static_cast<double>(weight.read.weight.elements());
    seconds += weight.seconds;
    if (weight.read.weight.elements() <= most_elements) continue;
    most_elements = weight.read.weight.elements();
    largest = storage;
  }
  if (elements < kLeastElements || seconds < kLeastPartOfTime * lowered.one_thread_seconds) return;
  // A long prompt may end with a product of one row, but that does not make it a token.
  if (most_rows > kMostSharedRows) return;
  estimate.shared_weight = largest;
  estimate.shared_elements = elements;
  estimate.shared_rows = most_rows;
}

int64_t PeakBytes(const Job& job, const LoweredPlan& lowered) {
  const Plan& plan = *job.plan;
  int64_t held = 0;
  int64_t peak = 0;
  for (size_t index = 0; index < lowered.stages.size(); ++index) {
    const LoweredStage& stage = lowered.stages[index];
    const int64_t rows = plan.stages[index].rows;
    const int64_t unsent_rows = std::min(rows, stage.banding.unsent_bands() * stage.banding.rows);
    for (const BufferId id : plan.stages[index].allocated) {
      const int64_t bytes = plan.buffers[id].bytes();
      held += job.HoldsWhole(id) ? bytes : bytes / rows * unsent_rows;
    }
    peak = std::max(peak, held + stage.slot.bytes() * stage.banding.slots);
    for (const BufferId id : plan.stages[index].released) held -= plan.buffers[id].bytes();
  }
  return peak;
}

}  // namespace halfpipe::cpu
