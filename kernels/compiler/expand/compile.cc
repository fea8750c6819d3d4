#include "kernels/compiler/expand/compile.h"

#include "absl/strings/cord.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/expander.h"
#include "kernels/compiler/syntax/parser.h"

namespace halfpipe {
namespace {

absl::StatusOr<Graph> ParseAndExpand(absl::string_view text, const InputTypes& inputs,
                                     const ResidentTypes& residents, CompileMeter& meter,
                                     const VariableSizes& variable) {
  const language::Source source(text);
  MemoryCharge code_charge(meter);
  HP_ASSIGN_OR_RETURN(const language::Code code, language::Parse(source, code_charge));
  return language::Expander(source, code, inputs, residents, variable, meter).Run();
}

}  // namespace

absl::StatusOr<Graph> Compile(absl::string_view text, const InputTypes& inputs,
                              const ResidentTypes& residents) {
  CompileMeter unguarded;
  return Compile(text, inputs, residents, unguarded);
}

absl::StatusOr<Graph> Compile(absl::string_view text, const InputTypes& inputs,
                              const ResidentTypes& residents, CompileMeter& meter,
                              const VariableSizes& variable) {
  absl::StatusOr<Graph> graph = ParseAndExpand(text, inputs, residents, meter, variable);
  // Return the guard's own error, which callers may have reworded as an error in the program.
  HP_RETURN_IF_ERROR(meter.status());
  return graph;
}

std::string PositionOf(const absl::Status& error) {
  return std::string(error.GetPayload(language::kPositionPayload).value_or(absl::Cord()));
}

}  // namespace halfpipe
