// A program's declarations of its inputs, which the server needs to serve it as a named program.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/syntax/declaration.h"

namespace halfpipe {

// The declarations outside any `def` or `for`, in order, except those of the program's own
// variables. Only the program's syntax is checked.
absl::StatusOr<std::vector<Declaration>> ListDeclarations(absl::string_view text);

}  // namespace halfpipe
