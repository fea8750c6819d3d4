// Kinds of step whose kernels are not written yet.
#include "kernels/base/check.h"
#include "kernels/cpu/common/kernel.h"

namespace halfpipe::cpu {

//


//

// ConvStep
// is not written.
std::unique_ptr<Kernel> MakeKernel(const StepContext&, const ConvStep&) { HP_UNREACHABLE(); }

//

//

}  // namespace halfpipe::cpu
