// What `halfpipe ls` prints.
#pragma once

#include <span>
#include <string>

#include "halfpipe/client.h"

namespace halfpipe::cli {

// A line for each tensor, in columns: "NAME: TYPE", its size, and any time to live.
std::string FormatListing(std::span<const TensorInfo> tensors);

// As "total: 3 tensors, 1.5 MiB".
std::string FormatTotal(std::span<const TensorInfo> tensors);

}  // namespace halfpipe::cli
