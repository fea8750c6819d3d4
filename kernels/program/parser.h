// Program text to Code.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/program/code.h"
#include "kernels/program/compile_meter.h"
#include "kernels/program/diagnostics.h"

namespace halfpipe::language {

// The code ends by giving each output. It points into the source's text. Its memory is added to
// `charge`, with that of the stack and the variables that running it takes: there is no recursion,
// so the text bounds those too.
absl::StatusOr<Code> Parse(const Source& source, MemoryCharge& charge);

}  // namespace halfpipe::language
