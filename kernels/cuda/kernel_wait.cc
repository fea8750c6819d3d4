#include "kernels/cuda/kernel_wait.h"

#include <algorithm>
#include <future>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {

absl::StatusOr<Runner::Readiness> KernelWait::Await(std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (true) {
    while (!unrequested_.empty() && std::ssize(loading_) < gpu_.tuning().compile_threads) {
      if (auto request = gpu_.StartLoading(unrequested_.front())) {
        loading_.push_back(std::move(request));
      }
      unrequested_ = unrequested_.subspan(1);
    }
    if (loading_.empty()) return Runner::Readiness::kReady;

    // Only the first wait can block, since it uses up the time. The others just look.
    const auto finished = std::ranges::find_if(loading_, [&](const auto& request) {
      return request->done.wait_until(deadline) == std::future_status::ready;
    });
    if (finished == loading_.end()) return Runner::Readiness::kNotYet;
    HP_RETURN_IF_ERROR((*finished)->done.get());
    loading_.erase(finished);
  }
}

}  // namespace halfpipe::cuda
