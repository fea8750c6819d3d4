#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/testing/guard_suite.h"

namespace halfpipe {
namespace {

INSTANTIATE_TEST_SUITE_P(Cpu, GuardSuite, testing::Values([] { return MakeCpuDevice(2); }));

}  // namespace
}  // namespace halfpipe
