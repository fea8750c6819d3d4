#include "kernels/cuda/steps/matmul/faster_route.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <string>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// The first round also loads cuBLASLt's kernels and fills the caches.
constexpr int kTimedRounds = 4;
// A later round that takes this long is precise enough, and more would only hold up the job.
constexpr double kLongRoundSeconds = 10e-3;
// Only Halfpipe's own launches go into a CUDA graph, so any other also ends the graph before it.
constexpr double kGraphBreakSeconds = 4e-6;

std::string ClassOf(const FusedKernel& kernel, const Shape& shape, int64_t depth) {
  const int64_t rows = shape[shape.size() - 2];
  const size_t source = kernel.source_hash();
  std::string key(reinterpret_cast<const char*>(&source), sizeof source);
  for (const int64_t size :
       {ElementCount(shape) / shape.back() / rows, rows, shape.back(), depth}) {
    key.push_back(static_cast<char>(std::bit_width(static_cast<uint64_t>(size - 1))));
  }
  return key;
}

}  // namespace

absl::Status EnqueueFasterRoute(const LaunchContext& launch, const FusedKernel& kernel,
                                const Shape& shape, int64_t depth,
                                absl::FunctionRef<absl::Status()> with_kernel,
                                absl::FunctionRef<absl::Status()> without_kernel) {
  if (!launch.gpu.tuning().times_products) return with_kernel();
  const auto time_both = [&]() -> OnceCache<RouteTimes>::Result {
    constexpr double kUntimed = std::numeric_limits<double>::infinity();
    RouteTimes best = {kUntimed, kUntimed};
    for (int round = 0; round < kTimedRounds; ++round) {
      HP_ASSIGN_OR_RETURN(const double with, launch.stream.Time(with_kernel));
      HP_ASSIGN_OR_RETURN(const double without, launch.stream.Time(without_kernel));
      best = {std::min(best.with_kernel, with), std::min(best.without_kernel, without)};
      if (round > 0 && with + without >= kLongRoundSeconds) break;
    }
    return std::make_shared<const RouteTimes>(best);
  };
  const OnceCache<RouteTimes>::Result timed =
      launch.gpu.route_times().GetOrMake(ClassOf(kernel, shape, depth), time_both);
  // The other route needs scratch, which this job, or another that was timing the class, may lack.
  if (absl::IsResourceExhausted(timed.status())) return with_kernel();
  HP_ASSIGN_OR_RETURN(const auto times, timed);
  return times->with_kernel <= times->without_kernel + kGraphBreakSeconds ? with_kernel()
                                                                          : without_kernel();
}

}  // namespace halfpipe::cuda
