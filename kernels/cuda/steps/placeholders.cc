// Kinds of step whose kernels are not written yet.
#include "kernels/base/check.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

// ScanStep
// is not written.
std::unique_ptr<StepKernel> MakeKernel(const StepContext&, const ScanStep&) { HP_UNREACHABLE(); }

//


//

//

// PoolStep
// is not written.
std::unique_ptr<StepKernel> MakeKernel(const StepContext&, const PoolStep&) { HP_UNREACHABLE(); }

//

}  // namespace halfpipe::cuda
