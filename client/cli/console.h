// Remarks for the person at the terminal, which stay out of the results.
#pragma once

#include <iostream>

#include "absl/strings/string_view.h"

namespace halfpipe::cli {

inline void Warn(absl::string_view text) { std::cerr << "halfpipe: warning: " << text << '\n'; }

}  // namespace halfpipe::cli
