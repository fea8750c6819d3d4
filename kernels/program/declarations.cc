#include "kernels/program/declarations.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/program/parser.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe {

std::string Declaration::TypeToString() const {
  const auto append = [](std::string* text, const Size& size) {
    std::visit([&](const auto& value) { absl::StrAppend(text, value); }, size);
  };
  return absl::StrCat(DTypeName(dtype), "[", absl::StrJoin(sizes, ", ", append), "]");
}

absl::StatusOr<std::vector<Declaration>> ListDeclarations(absl::string_view text) {
  CompileMeter unguarded;
  MemoryCharge charge(unguarded);
  HP_ASSIGN_OR_RETURN(language::Code code, language::Parse(language::Source(text), charge));
  std::vector<Declaration> declarations;
  for (language::Code::Check& check : code.checks) {
    if (check.top_level) declarations.push_back(std::move(check.declaration));
  }
  return declarations;
}

}  // namespace halfpipe
