// Python's own built-in functions, and the few private ones that only the prelude can call.
#pragma once

#include <vector>

#include "kernels/compiler/library/builtins.h"

namespace halfpipe::language {

std::vector<Builtin> PythonBuiltins();

}  // namespace halfpipe::language
