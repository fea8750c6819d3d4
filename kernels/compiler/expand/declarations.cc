#include "kernels/compiler/expand/declarations.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/parser.h"

namespace halfpipe {

absl::StatusOr<std::vector<Declaration>> ListDeclarations(absl::string_view text) {
  CompileMeter unguarded;
  MemoryCharge charge(unguarded);
  HP_ASSIGN_OR_RETURN(language::Code code, language::Parse(language::Source(text), charge));
  std::vector<Declaration> declarations;
  using Kind = language::Command::Kind;
  // A name that is assigned before it is read is a variable, not an input.
  absl::flat_hash_map<language::Symbol, Kind> first_use;
  for (size_t i = 0; i < code.commands.size(); ++i) {
    const language::Command& command = code.commands[i];
    if (command.kind == Kind::kDefine) {
      i = code.functions[command.argument].end - 1;
    } else if (command.kind == Kind::kLoad || command.kind == Kind::kStore) {
      first_use.try_emplace(command.argument, command.kind);
    } else if (command.kind == Kind::kDeclare && code.checks[command.argument].top_level) {
      Declaration& declaration = code.checks[command.argument].declaration;
      const auto use = first_use.find(code.checks[command.argument].root);
      const bool is_variable = use != first_use.end() && use->second == Kind::kStore;
      if (!is_variable) declarations.push_back(std::move(declaration));
    }
  }
  return declarations;
}

}  // namespace halfpipe
