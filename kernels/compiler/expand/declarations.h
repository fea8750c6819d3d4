// What a program says about its inputs, for those who serve it under a name.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/syntax/declaration.h"

namespace halfpipe {

// The declarations outside any `def` or `for`, in order, but for those of the program's own
// variables. Checks the program's syntax only.
absl::StatusOr<std::vector<Declaration>> ListDeclarations(absl::string_view text);

}  // namespace halfpipe
