// Program text to Code.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/syntax/code.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {

// The language has no methods. This callback says what to write instead of `x.name(...)`. It is
// passed in because it needs the table of built-in functions, which the parser does not know.
using MethodAdvice = std::string (*)(absl::string_view name);

// The code ends with a kOutput for each output, and points into the source's text. Its memory is
// added to `charge`, along with the stack and variables needed to run it. The language has no
// recursion, so the size of the text bounds those too.
absl::StatusOr<Code> Parse(const Source& source, MethodAdvice advice_for_method,
                           MemoryCharge& charge);

}  // namespace halfpipe::language
