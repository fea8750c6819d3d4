#include "kernels/compiler/syntax/declaration.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace halfpipe {

std::string Declaration::TypeToString() const {
  const auto append = [](std::string* text, const Size& size) {
    std::visit([&](const auto& value) { absl::StrAppend(text, value); }, size);
  };
  return absl::StrCat(DTypeName(dtype), "[", absl::StrJoin(sizes, ", ", append), "]");
}

}  // namespace halfpipe
