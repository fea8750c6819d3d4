// Program text to Code.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/program/code.h"
#include "kernels/program/diagnostics.h"

namespace halfpipe::language {

// The code ends by giving each output. It points into the source's text.
absl::StatusOr<Code> Parse(const Source& source);

}  // namespace halfpipe::language
