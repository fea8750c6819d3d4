#include "kernels/compiler/library/prelude.h"

#include <optional>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/compiler/syntax/parser.h"

namespace halfpipe::language {
namespace {

// A default value in the prelude is a single token, so nothing has to run to get it.
Value DefaultValue(const Code& code, const Command& command) {
  using Kind = Command::Kind;
  if (command.kind == Kind::kConstant) return Value(code.constants[command.argument]);
  if (command.kind == Kind::kString) return Value(Text{code.names[command.argument]});
  HP_DCHECK(command.kind == Kind::kNone);
  return {};
}

Prelude* ParsePrelude() {
  CompileMeter unguarded;
  MemoryCharge charge(unguarded);
  auto* prelude = new Prelude{Parse(Source(PreludeText()), charge).value()};
  const Code& code = prelude->code;
  for (size_t at = 0; at < code.commands.size(); ++at) {
    if (code.commands[at].kind != Command::Kind::kDefine) continue;
    const Code::Function& function = code.functions[code.commands[at].argument];
    Builtin builtin{.name = code.names[function.name],
                    .parameters = function.parameter_names,
                    .composite = true,
                    .definition = &function,
                    .first_command = at + 1};
    for (size_t i = at - function.default_count; i < at; ++i) {
      builtin.defaults.push_back(DefaultValue(code, code.commands[i]));
    }
    prelude->functions.push_back(std::move(builtin));
  }
  return prelude;
}

}  // namespace

const Prelude& ThePrelude() {
  static const Prelude* const prelude = ParsePrelude();
  return *prelude;
}

}  // namespace halfpipe::language
