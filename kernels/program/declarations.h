// What a program says about its inputs, for those who serve it under a name.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"

namespace halfpipe {

// As in `x: f16[B, 384]`.
struct Declaration {
  using Size = std::variant<int64_t, std::string>;

  // It may be dotted.
  std::string name;
  DType dtype = DType::kF32;
  std::vector<Size> sizes;

  std::string TypeToString() const;
};

// The declarations outside any `def` or `for`, in order, but for those of the program's own
// variables. Checks the program's syntax only.
absl::StatusOr<std::vector<Declaration>> ListDeclarations(absl::string_view text);

}  // namespace halfpipe
