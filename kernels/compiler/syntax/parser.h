// Program text to Code.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/syntax/code.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {

// The code ends by giving its outputs, and points into the source's text. Its memory is
// added to `charge`, along with the stack and variables needed to run it. The language has no
// recursion, so the size of the text bounds those too.
absl::StatusOr<Code> Parse(const Source& source, MemoryCharge& charge);

}  // namespace halfpipe::language
