// Kinds of step whose kernels are not written yet.
#include "kernels/base/check.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

//


//

//

//

}  // namespace halfpipe::cuda
