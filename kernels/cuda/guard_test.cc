#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/runtime/testing/guard_suite.h"

namespace halfpipe::cuda {
namespace {

INSTANTIATE_TEST_SUITE_P(Fake, GuardSuite, ::testing::Values([] { return fake::OpenGpu(0); }));

}  // namespace
}  // namespace halfpipe::cuda
