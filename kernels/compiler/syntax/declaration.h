// A type annotation on a name.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "halfpipe/dtype.h"

namespace halfpipe {

// As in `x: f16[B, 384]`.
struct Declaration {
  using Size = std::variant<int64_t, std::string>;

  // May be dotted, as in `layer.weight`.
  std::string name;
  DType dtype = DType::kF32;
  std::vector<Size> sizes;

  std::string TypeToString() const;
};

}  // namespace halfpipe
