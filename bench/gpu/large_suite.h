// Tests with sizes that the fake and the interpreter cannot afford.
#pragma once

#include "gtest/gtest.h"
#include "kernels/cuda/testing/kernel_suite.h"

namespace halfpipe::cuda {

class LargeSuite : public ::testing::TestWithParam<KernelSuiteOptions> {};

}  // namespace halfpipe::cuda
