// The part of the library that is written in the language itself, in the files of prelude/.
#pragma once

#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

struct Prelude {
  Code code;
  std::vector<Builtin> functions;
};

// It is parsed once, when a program first calls something that is not written in C++.
const Prelude& ThePrelude();

// Those files, joined. CMake generates this function.
absl::string_view PreludeText();

}  // namespace halfpipe::language
