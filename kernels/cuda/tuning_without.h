// The switches that turn parts of the CUDA device off. It needs no CUDA toolkit.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/cuda/driver/tuning.h"

namespace halfpipe::cuda {

// `names` has commas between them: those of fast paths, `all` for every fast path, `graphs`,
// `timing` for that of products, and `none`.
absl::StatusOr<Tuning> TuningWithout(absl::string_view names);

}  // namespace halfpipe::cuda
