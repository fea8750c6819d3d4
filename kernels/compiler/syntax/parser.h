// Program text to Code.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/syntax/code.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {

// The language has no methods. This words what to write instead of `x.name(...)`, which takes the
// table of built-in functions, of which the parser knows nothing.
using MethodAdvice = std::string (*)(absl::string_view name);

// The code ends by giving each output. It points into the source's text. Its memory is added to
// `charge`, with that of the stack and the variables that running it takes: there is no recursion,
// so the text bounds those too.
absl::StatusOr<Code> Parse(const Source& source, MethodAdvice advice_for_method,
                           MemoryCharge& charge);

}  // namespace halfpipe::language
