// The commands that call functions: the program's own, the prelude's, and those written in C++.
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/expander.h"
#include "kernels/compiler/functions/operators.h"
#include "kernels/compiler/library/advice.h"
#include "kernels/compiler/library/prelude.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

absl::Status InFunction(absl::string_view name, absl::Status error) {
  if (error.code() != absl::StatusCode::kInvalidArgument) return error;
  return Invalid(name.substr(0, 80), "(): ", error.message());
}

// `append` or `extend`. The list is the first of the arguments.
absl::Status ChangeList(GraphBuilder& graph, absl::string_view method, Arguments arguments) {
  if (arguments.size() != 2) return Invalid("it takes 1 argument, not ", arguments.size() - 1);
  Value more = arguments[1];
  if (method == "append") {
    HP_ASSIGN_OR_RETURN(more, MakeSequence(Sequence::Kind::kTuple, {&more, 1}, graph.meter()));
  }
  if (more.list() == nullptr) return WrongKind(graph, more, "the argument", "a list");
  return ExtendList(*arguments[0].mutable_list(), *more.list());
}

}  // namespace

absl::Status Expander::Call(const Command& command) {
  using enum Code::Call::Kind;
  const Code::Call& call = code_->calls[command.argument];
  steps_ += kStepsToAllocate + scopes_.reach();
  MemoryCharge charge(graph_.meter());
  HP_ASSIGN_OR_RETURN(std::vector<Value> arguments,
                      PopItems(call.argument_count + (call.kind == kMethod ? 1 : 0), charge));
  if (call.kind == kMethod) return CallMethod(command, std::move(arguments));
  const Closure* own = call.kind == kPlain ? scopes_.FindFunction(call.function) : nullptr;
  if (own != nullptr) return CallOwn(*own, command, arguments);
  const absl::string_view name = code_->names[call.function];
  const Builtin* builtin = FindBuiltin(name, /*may_be_private=*/prelude_call_.has_value());
  if (builtin == nullptr) return UnknownFunction(name, /*may_be_own=*/call.kind == kPlain);
  return CallBuiltin(*builtin, command, std::move(arguments));
}

absl::Status Expander::CallMethod(const Command& command, std::vector<Value> arguments) {
  const Code::Call& call = code_->calls[command.argument];
  const absl::string_view name = code_->names[call.function];
  const Value& receiver = arguments[0];
  if (const Prefix* prefix = receiver.prefix()) {
    const std::string advice = AdviceForModule(prefix->name, name);
    if (!advice.empty()) return Invalid(advice);
    return prefix->known ? WrongKind(graph_, receiver, "", "") : UnknownName(prefix->name);
  }
  if (receiver.mutable_list() != nullptr && (name == "append" || name == "extend")) {
    if (!call.keywords.empty()) return InFunction(name, Invalid("its argument has no name"));
    ChargeForLists(Arguments(arguments).subspan(1));
    HP_RETURN_IF_ERROR(InFunction(name, ChangeList(graph_, name, arguments)));
    return Push(Value());
  }
  // NumPy's scalars have methods, as in np.sqrt(2).astype(f16), and here those are constants.
  const bool has_methods = receiver.tensor() != nullptr || receiver.is_constant();
  if (const Builtin* method = has_methods ? FindMethod(name) : nullptr) {
    return CallBuiltin(*method, command, std::move(arguments));
  }
  return Invalid(language::Describe(graph_, receiver), " has no method ", Quote(name),
                 has_methods ? AdviceForMethod(name) : "");
}

absl::Status Expander::CallBuiltin(const Builtin& builtin, const Command& command,
                                   std::vector<Value> arguments) {
  const Code::Call& call = code_->calls[command.argument];
  const absl::string_view name = code_->names[call.function];
  const auto refuse = [&](const absl::Status& error) {
    return prelude_call_ ? error : InFunction(name, error);
  };
  absl::StatusOr<std::vector<Value>> bound = BindArguments(
      name, builtin.parameters, builtin.defaults, arguments, call.keywords, graph_.meter());
  if (!bound.ok()) return refuse(bound.status());
  if (!prelude_call_) graph_.set_origin(builtin.composite ? PublicName(builtin) : "");
  if (builtin.definition != nullptr) {
    if (!prelude_call_) prelude_call_ = {name, &call, std::move(arguments), activations_.size()};
    Enter(command, {builtin.definition, {}, builtin.first_command, Closure::kNoScope},
          *std::move(bound));
    code_ = &ThePrelude().code;
    return absl::OkStatus();
  }
  if (builtin.walks_lists) ChargeForLists(*bound);
  absl::StatusOr<Value> result = builtin.body(graph_, *bound);
  if (!prelude_call_) graph_.set_origin("");
  if (!result.ok()) return refuse(result.status());
  return PushResult(std::move(result));
}

absl::Status Expander::CallOwn(const Closure& callee, const Command& command, Arguments arguments) {
  const Code::Call& call = code_->calls[command.argument];
  const Code::Function& function = *callee.function;
  const absl::string_view name = code_->names[function.name];
  if (scopes_.IsRunning(function)) {
    return Invalid(Quote(name), " calls itself, and the language has no recursion");
  }
  if (scopes_.depth() == kMaxNesting) {
    return Invalid("calls are nested more than ", kMaxNesting, " deep");
  }
  steps_ += std::ssize(function.parameters) * (1 + std::ssize(call.keywords)) +
            static_cast<int64_t>(scopes_.depth() / 32);
  absl::StatusOr<std::vector<Value>> bound = BindArguments(
      "", function.parameter_names, callee.defaults, arguments, call.keywords, graph_.meter());
  if (!bound.ok()) return InFunction(name, bound.status());
  Enter(command, callee, *std::move(bound));
  return absl::OkStatus();
}

void Expander::Enter(const Command& command, const Closure& callee, std::vector<Value> arguments) {
  // Entering the scope may move `callee`.
  const Code::Function& function = *callee.function;
  activations_.push_back({.opener = &command, .resume = next_});
  next_ = callee.body;
  scopes_.Enter(callee);
  for (size_t i = 0; i < arguments.size(); ++i) {
    scopes_.Assign(function.parameters[i], std::move(arguments[i]));
  }
}

// The result stays on the stack.
void Expander::Return() {
  while (activations_.back().opener->kind == Command::Kind::kLoop) activations_.pop_back();
  next_ = activations_.back().resume;
  activations_.pop_back();
  scopes_.Leave();
  if (!prelude_call_ || activations_.size() > prelude_call_->depth) return;
  prelude_call_.reset();
  code_ = &program_;
  graph_.set_origin("");
  // A cast or a name inside the prelude is not the program's own.
  if (const TensorValue* tensor = stack_.back().tensor()) {
    stack_.back() = Value::Of(tensor->node);
    CountOperations(1);
  }
}

absl::Status Expander::UnknownFunction(absl::string_view name, bool may_be_own) const {
  const std::string unknown = absl::StrCat("no function is named ", Quote(name));
  if (const std::string advice = AdviceForFunction(name); !advice.empty()) {
    return Invalid(unknown, advice);
  }
  if (const absl::StatusOr<DType> dtype = ParseDType(name); dtype.ok()) {
    return Invalid(unknown, "; the cast is written ", DTypeName(*dtype), "(x)");
  }
  NearestName nearest(graph_.meter());
  for (const Builtin* builtin : AllBuiltins()) nearest.Consider(name, builtin->name);
  for (const Code::Function& function : program_.functions) {
    if (may_be_own) nearest.Consider(name, program_.names[function.name]);
  }
  if (nearest.best() == name) return Invalid(unknown, " here; its def must come first");
  return Invalid(unknown, "; the nearest is ", Quote(nearest.best()));
}

std::string Expander::Describe(const PreludeCall& call) const {
  constexpr size_t kMostShown = 6;
  const std::span<const absl::string_view> keywords = call.call->keywords;
  const size_t positional = call.arguments.size() - keywords.size();
  std::vector<std::string> shown;
  for (size_t i = 0; i < std::min(call.arguments.size(), kMostShown); ++i) {
    shown.push_back(absl::StrCat(i < positional ? "" : absl::StrCat(keywords[i - positional], "="),
                                 AsWritten(graph_, call.arguments[i])));
  }
  if (call.arguments.size() > kMostShown) shown.emplace_back("...");
  return absl::StrCat(call.name, "(", absl::StrJoin(shown, ", "), ")");
}

}  // namespace halfpipe::language
