// Stands in for the CUDA tests in a build that has no toolkit, so that their absence shows.
#include <gtest/gtest.h>

namespace {

TEST(Cuda, NeedsTheToolkit) { GTEST_SKIP() << "this build has no CUDA toolkit"; }

}  // namespace
