// A run's profile as a table for people.
#pragma once

#include <string>

#include "halfpipe/client.h"

namespace halfpipe::cli {

// The kernels, slowest first, and then where the first infinity and the first NaN were written.
std::string FormatProfile(const RunStats& stats, const Program& program, const Inputs& inputs);

}  // namespace halfpipe::cli
