// Plans as text, for `explain`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// One line for each step. `algorithms`, if given, are from Device::Algorithms().
std::vector<std::string> DescribeKernels(const Plan& plan,
                                         std::span<const std::string> algorithms = {});

}  // namespace halfpipe
