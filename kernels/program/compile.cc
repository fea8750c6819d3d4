#include "kernels/program/compile.h"

#include "absl/strings/cord.h"
#include "kernels/program/expander.h"
#include "kernels/program/parser.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe {

absl::StatusOr<Graph> Compile(absl::string_view text, const InputTypes& inputs,
                              const ResidentTypes& residents, const CompileGuard& guard) {
  const language::Source source(text);
  HP_ASSIGN_OR_RETURN(const language::Code code, language::Parse(source));
  return language::Expander(source, code, inputs, residents).Run(guard);
}

std::string PositionOf(const absl::Status& error) {
  return std::string(error.GetPayload(language::kPositionPayload).value_or(absl::Cord()));
}

}  // namespace halfpipe
