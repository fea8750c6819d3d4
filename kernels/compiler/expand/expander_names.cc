// The commands that read names, dotted or not, and check them against declarations.
#include <string>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/expander.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {

absl::Status Expander::Load(const Command& command) {
  const absl::string_view name = code_->names[command.argument];
  steps_ += scopes_.reach() / 4;
  const Scopes::Lookup variable = scopes_.FindVariable(command.argument);
  if (variable.value != nullptr) {
    stack_.push_back(*variable.value);
    return absl::OkStatus();
  }
  if (variable.unassigned) {
    return absl::NotFoundError(
        absl::StrCat(Quote(name),
                     " has no value yet: the function assigns it, which makes it the function's "
                     "own; pass it in as an argument"));
  }
  // The prelude names no tensor, so none can change what it means.
  if (prelude_call_) return Push(FindNamedValue(name).value_or(Value()));
  return PushOuterName(name, command);
}

absl::Status Expander::Attribute(const Command& command) {
  const absl::string_view part = code_->names[command.argument];
  const Value base = Pop();
  if (const Prefix* prefix = base.prefix()) {
    if (!prefix->known && IsTensorAttribute(part)) return UnknownName(prefix->name);
    return PushOuterName(absl::StrCat(prefix->name, ".", part), command, prefix->known);
  }
  const TensorValue* tensor = base.tensor();
  if (tensor != nullptr && tensor->named && !prelude_call_ && !IsReservedAttribute(part)) {
    const std::string name = absl::StrCat(graph_.BoundName(tensor->node), ".", part);
    if (!IsTensorAttribute(part) || outer_.Has(name)) return PushOuterName(name, command);
  }
  if (tensor == nullptr) {
    return Invalid(language::Describe(graph_, base), " has no attribute ", Quote(part));
  }
  if (IsTensorAttribute(part)) return PushResult(TensorAttribute(graph_, tensor->node, part));
  return Invalid(language::Describe(graph_, base), " has ", kTensorAttributes, ", but no ",
                 Quote(part),
                 FindMethod(part) != nullptr ? "; a method needs its parentheses" : "");
}

absl::Status Expander::Subscript(const Command& command) {
  const Value index = Pop();
  const Value base = Pop();
  const Prefix* prefix = base.prefix();
  if (prefix == nullptr) {
    ChargeForLists({&index, 1});
    absl::StatusOr<Value> result = Index(graph_, base, index);
    // Picking one item of a list copies nothing, so it does not count towards the limits.
    const bool picked = base.list() != nullptr && index.is_integer();
    return picked ? Push(std::move(result)) : PushResult(std::move(result));
  }
  if (index.is_integer()) {
    return PushOuterName(absl::StrCat(prefix->name, ".", index.integer().Specialize()), command,
                         prefix->known);
  }
  if (!prefix->known) return UnknownName(prefix->name);
  if (index.is_constant()) return ToInteger(graph_, index, "a part of a name").status();
  return WrongKind(graph_, base, "what is indexed", "a tensor");
}

absl::Status Expander::PushOuterName(absl::string_view name, const Command& command,
                                     bool start_is_known) {
  if (name.size() > kMaxNameBytes) {
    return Invalid("a name may have ", kMaxNameBytes, " bytes; ", Quote(name), " has more");
  }
  steps_ += std::ssize(name) / 32;
  const Value& value = stack_.emplace_back(outer_.Find(name));
  const bool unknown = value.prefix() != nullptr && !value.prefix()->known;
  if (unknown && start_is_known) unknown_part_ = command.position;
  return unknown && !command.continued ? UnknownName(name) : absl::OkStatus();
}

void Expander::MentionInputs(std::span<const Command> commands) {
  using Kind = Command::Kind;
  std::string name(code_->names[commands[0].argument]);
  // The code always ends with an output, so this loop stops before the end of `commands`.
  for (size_t next = 1;; ++next) {
    const bool is_tensor = outer_.MentionInput(name);
    if (!commands[next - 1].continued || !outer_.HasInputUnder(name)) return;
    const Command& command = commands[next];
    if (command.kind == Kind::kAttribute) {
      const absl::string_view part = code_->names[command.argument];
      if (is_tensor && IsReservedAttribute(part)) return;
      absl::StrAppend(&name, ".", part);
    } else if (command.kind == Kind::kConstant && commands[++next].kind == Kind::kIndex) {
      if (is_tensor) return;
      absl::StrAppend(&name, ".", ToString(code_->constants[command.argument]));
    } else {
      return;
    }
  }
}

absl::Status Expander::UnknownName(absl::string_view name) {
  constexpr int64_t kNanosecondsPerScope = 20;
  position_ = unknown_part_;
  std::vector<absl::string_view> variables;
  for (Symbol symbol = 0; symbol < std::ssize(code_->names); ++symbol) {
    HP_RETURN_IF_ERROR(graph_.meter().Spend(kNanosecondsPerScope * scopes_.reach()));
    // A variable of this very name can only be that of a comprehension which has ended.
    if (code_->names[symbol] == name) continue;
    if (scopes_.FindVariable(symbol).value != nullptr) variables.push_back(code_->names[symbol]);
  }
  return outer_.NotFound(name, variables);
}

absl::Status Expander::Declare(const Code::Check& check) {
  const Declaration& declaration = check.declaration;
  const Value value = Pop();
  if (value.tensor() == nullptr) return WrongKind(graph_, value, "what is declared", "a tensor");
  const SymType& type = graph_.type(value.tensor()->node);
  const auto mismatch = [&](const auto&... why) {
    return Invalid(Quote(declaration.name), " is ", type.ToString(), " but is declared ",
                   declaration.TypeToString().substr(0, 200), why...);
  };
  if (type.dtype != declaration.dtype || type.shape.size() != declaration.sizes.size()) {
    return mismatch();
  }
  steps_ += std::ssize(check.symbols) * scopes_.reach();
  auto symbol = check.symbols.begin();
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    const SymInt size = type.shape[axis];
    if (const auto* fixed = std::get_if<int64_t>(&declaration.sizes[axis])) {
      if (*fixed != size) return mismatch();
      continue;
    }
    const Value* bound = scopes_.FindVariable(*symbol).value;
    if (bound == nullptr) {
      scopes_.Assign(*symbol, Value::OfSize(size));
    } else if (!bound->is_integer() || bound->integer() != size) {
      return mismatch(", where ", code_->names[*symbol].substr(0, 80), " is ",
                      language::Describe(graph_, *bound));
    }
    ++symbol;
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::language
