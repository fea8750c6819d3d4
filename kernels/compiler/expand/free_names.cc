#include "kernels/compiler/expand/free_names.h"

#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/syntax/parser.h"

namespace halfpipe {
namespace language {
namespace {

// The variables, parameters, declared sizes and functions of all scopes together.
absl::flat_hash_set<Symbol> BoundSymbols(const Code& code) {
  absl::flat_hash_set<Symbol> bound;
  for (const Command& command : code.commands) {
    if (command.kind == Command::Kind::kStore) bound.insert(command.argument);
  }
  for (const Code::Function& function : code.functions) {
    bound.insert(function.name);
    bound.insert(function.parameters.begin(), function.parameters.end());
  }
  for (const Code::Check& check : code.checks) {
    bound.insert(check.symbols.begin(), check.symbols.end());
  }
  return bound;
}

// The name that a kLoad begins, and the attributes after it continue.
std::string DottedName(const Code& code, std::span<const Command> commands) {
  std::string name(code.names[commands.front().argument]);
  for (const Command& command : commands.subspan(1)) {
    if (command.kind != Command::Kind::kAttribute) break;
    const absl::string_view part = code.names[command.argument];
    if (IsTensorAttribute(part)) break;
    absl::StrAppend(&name, ".", part);
  }
  return name;
}

absl::StatusOr<std::set<std::string>> FreeNamesIn(const Source& source) {
  CompileMeter unguarded;
  MemoryCharge charge(unguarded);
  HP_ASSIGN_OR_RETURN(const Code code, Parse(source, charge));
  const absl::flat_hash_set<Symbol> bound = BoundSymbols(code);
  std::set<std::string> names;
  for (size_t i = 0; i < code.commands.size(); ++i) {
    const Command& command = code.commands[i];
    if (command.kind == Command::Kind::kLoad && !bound.contains(command.argument)) {
      std::string name = DottedName(code, std::span(code.commands).subspan(i));
      if (!FindNamedValue(name)) names.insert(std::move(name));
    } else if (command.kind == Command::Kind::kCall) {
      const Code::Call& call = code.calls[command.argument];
      const absl::string_view name = code.names[call.function];
      if (call.kind == Code::Call::Kind::kMethod || bound.contains(call.function)) continue;
      if (FindBuiltin(name) != nullptr) continue;
      return source.ErrorAt(command.position, "no function is named ", Quote(name));
    }
  }
  return names;
}

}  // namespace
}  // namespace language

std::string MissingNameOf(const absl::Status& error) {
  return std::string(error.GetPayload(kMissingNamePayload).value_or(absl::Cord()));
}

absl::StatusOr<std::set<std::string>> ListFreeNames(absl::string_view text) {
  return language::FreeNamesIn(language::Source(text));
}

}  // namespace halfpipe
