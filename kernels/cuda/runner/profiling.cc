#include "kernels/cuda/runner/profiling.h"

#include <algorithm>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/traffic.h"
#include "kernels/cuda/kernel/non_finite/abi.h"
#include "kernels/runtime/job_profile.h"

namespace halfpipe::cuda {
namespace {

// `origin` is the address of the buffer's element 0.
absl::StatusOr<NonFinite> CountOnGpu(Gpu& gpu, Stream& stream, const StridedElements& elements,
                                     DType dtype, Word origin) {
  // The kernel's counters have 32 bits.
  constexpr int64_t kMostPerLaunch = 1 << 30;
  // With many elements for each thread, few threads have to add to the counters.
  constexpr int64_t kElementsPerThread = 64;
  HP_ASSIGN_OR_RETURN(const auto loaded, gpu.KernelFor(NonFiniteSource()));
  HP_ASSIGN_OR_RETURN(const DeviceMemory counters, stream.Scratch(sizeof(kernel::NonFiniteCounts)));
  kernel::NonFiniteArguments arguments{.counts = counters.address(),
                                       .origin = origin + elements.layout.offset * SizeOf(dtype),
                                       .element_bytes = static_cast<int>(SizeOf(dtype)),
                                       .infinity = InfinityBits(dtype),
                                       .rank = static_cast<int>(elements.shape.size())};
  HP_DCHECK(arguments.rank <= kernel::kMostCountedAxes);
  std::ranges::copy(elements.shape, arguments.sizes);
  std::ranges::copy(elements.layout.strides, arguments.strides);

  NonFinite found;
  const int64_t count = ElementCount(elements.shape);
  for (; arguments.begin < count; arguments.begin = arguments.end) {
    arguments.end = std::min<int64_t>(count, arguments.begin + kMostPerLaunch);
    const int64_t threads = DivideUp(arguments.end - arguments.begin, kElementsPerThread);
    HP_RETURN_IF_ERROR(stream.Clear(counters));
    HP_RETURN_IF_ERROR(stream.Launch(loaded, {BlocksToCover(threads)}, BytesOf(arguments)));
    kernel::NonFiniteCounts counts;
    HP_RETURN_IF_ERROR(stream.Download(&counts, counters.address(), sizeof(counts)));
    found += {counts.nans, counts.infinities};
  }
  return found;
}

}  // namespace

absl::Status EnqueueProfiled(ReadyJob& job, Stream& stream, const Band& band, size_t first_step,
                             size_t step_count, absl::FunctionRef<absl::Status()> enqueue) {
  const Plan& plan = *job.job.plan;
  const Stage& stage = plan.stages[band.stage];
  HP_ASSIGN_OR_RETURN(const double seconds, stream.Time(enqueue));
  for (size_t index = first_step; index < first_step + step_count; ++index) {
    const Step& step = stage.steps[index];
    const int64_t rows = stage.RowsOf(step);
    // Steps that share a launch have the same shape and tape.
    JobProfile::Measures measures{.seconds = seconds / static_cast<double>(step_count)};
    for (const StridedElements& elements : WritesOf(step, band.begin * rows, band.end * rows)) {
      const DType dtype = plan.buffers[elements.buffer].dtype;
      if (!IsFloat(dtype)) continue;
      const Word origin = job.memory.OriginOf(elements.buffer, band);
      HP_ASSIGN_OR_RETURN(const NonFinite found,
                          CountOnGpu(job.gpu, stream, elements, dtype, origin));
      measures.written += found;
    }
    job.job.profile->Add(band.stage, index, measures);
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
