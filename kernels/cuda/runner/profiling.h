// Measures the kernels of a profiled job.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/runner/flight.h"

namespace halfpipe::cuda {

// Times what `enqueue` queues: the band's share of `step_count` steps of its stage, from
// `first_step` on. Then counts what they wrote, and adds both to Job::profile. Waits for the
// stream.
absl::Status EnqueueProfiled(ReadyJob& job, Stream& stream, const Band& band, size_t first_step,
                             size_t step_count, absl::FunctionRef<absl::Status()> enqueue);

}  // namespace halfpipe::cuda
