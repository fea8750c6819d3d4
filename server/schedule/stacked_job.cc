#include "server/schedule/stacked_job.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/stack.h"

namespace halfpipe {

absl::StatusOr<Job> StackJobs(std::span<const Job> jobs) {
  HP_DCHECK(!jobs.empty());
  Job stacked = jobs.front();
  std::ranges::fill(stacked.deliveries, Delivery::kKeep);
  if (jobs.size() == 1) return stacked;

  std::vector<bool> shared;
  shared.reserve(stacked.arguments.size());
  for (const Job::Argument& argument : stacked.arguments) shared.push_back(argument.resident);
  stacked.plan = std::make_shared<Plan>(StackPlan(*stacked.plan, shared, std::ssize(jobs)));
  for (size_t index = 0; index < shared.size(); ++index) {
    if (shared[index]) continue;
    HP_ASSIGN_OR_RETURN(Tensor all, Tensor::Allocate(stacked.plan->bindings[index].type));
    std::byte* next = all.mutable_data();
    for (const Job& job : jobs) {
      HP_ASSIGN_OR_RETURN(const Tensor one, job.arguments[index].handle.Host());
      next = std::copy_n(one.data(), one.bytes(), next);
    }
    stacked.arguments[index].handle = TensorHandle(all);
  }
  return stacked;
}

absl::StatusOr<Tensor> Unstack(const TensorHandle& stacked, const TensorType& type, int index) {
  HP_ASSIGN_OR_RETURN(Tensor all, stacked.Host());
  if (all.type() == type) return all;
  HP_DCHECK((index + 1) * type.bytes() <= all.bytes());
  // A slice would keep every caller's part in memory for as long as one of them is stored.
  return Tensor::FromBytes(type,
                           {all.data() + index * type.bytes(), static_cast<size_t>(type.bytes())});
}

}  // namespace halfpipe
