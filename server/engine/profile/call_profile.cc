#include "server/engine/profile/call_profile.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/compiler/plan/traffic.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "server/memory/byte_size.h"

namespace halfpipe {

absl::StatusOr<std::shared_ptr<CallProfile>> CallProfile::Make(const Plan& plan,
                                                               MemoryBudget& budget) {
  // A Kernel, its measures, and what Finish() holds for it meanwhile.
  constexpr int64_t kBytesPerKernel = 384;
  auto profile = std::make_shared<CallProfile>();
  profile->kernel_count_ = plan.kernel_count();
  const int64_t bytes =
      profile->kernel_count_ * (kBytesPerKernel + profile->most_description_bytes());
  HP_ASSIGN_OR_RETURN(profile->charge_, budget.Reserve(bytes, "the profile"));
  return profile;
}

int64_t CallProfile::most_description_bytes() const {
  return std::clamp<int64_t>(2 * kMiB / std::max(kernel_count_, 1), 32, kKiB);
}

Job CallProfile::Measuring(Job job) {
  job.profile = measured_ = std::make_shared<JobProfile>(*job.plan);
  return job;
}

void CallProfile::Finish(const Plan& plan, const Device& device, absl::string_view program) {
  std::vector<std::string> descriptions =
      DescribeKernels(plan, device.Algorithms(plan), most_description_bytes());
  std::vector<std::pair<language::Position, size_t>> positions;
  positions.reserve(kernel_count_);
  kernels_.reserve(kernel_count_);
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      const size_t index = kernels_.size();
      positions.emplace_back(step.position, index);
      kernels_.push_back({.description = std::move(descriptions[index]),
                          .flops = step.flops(),
                          .bytes = BytesReadAndWritten(step, plan.buffers),
                          .measures = measured_->Of(index)});
    }
  }
  // In this order, one pass over the text finds all the lines.
  std::ranges::sort(positions);
  const language::Source source(program);
  language::Position counted = 0;
  int line = 1;
  for (const auto& [position, index] : positions) {
    line += source.LineBreaks(std::exchange(counted, position), position);
    kernels_[index].line = line;
  }
}

}  // namespace halfpipe
