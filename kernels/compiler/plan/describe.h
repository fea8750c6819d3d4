// Plans as text, for `explain`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// One line for each step, of at most `max_bytes`. `algorithms`, if given, are from
// Device::Algorithms().
std::vector<std::string> DescribeKernels(const Plan& plan,
                                         std::span<const std::string> algorithms = {},
                                         size_t max_bytes = std::string::npos);

// At most `max_bytes` of a line, ending in "..." if it is cut.
std::string Shortened(absl::string_view line, size_t max_bytes);

}  // namespace halfpipe
