#include "kernels/compiler/expand/expander.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/functions/operators.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

using Kind = Command::Kind;

// What an allocation costs, in steps.
constexpr int64_t kStepsToAllocate = 2;

absl::Status InFunction(absl::string_view name, absl::Status error) {
  if (error.code() != absl::StatusCode::kInvalidArgument) return error;
  return Invalid(name.substr(0, 80), "(): ", error.message());
}

}  // namespace

absl::StatusOr<Graph> Expander::Run() && {
  constexpr int64_t kNanosecondsPerStep = 60;
  while (next_ < code_.commands.size()) {
    const Command& command = code_.commands[next_++];
    position_ = command.position;
    const int64_t steps_before = steps_++;
    const absl::Status done = Execute(command);
    HP_RETURN_IF_ERROR(graph_.meter().Spend((steps_ - steps_before) * kNanosecondsPerStep));
    if (!done.ok()) return Locate(done);
    if (const absl::Status within = CheckLimits(); !within.ok()) return Locate(within);
  }
  // An input counts as named even in code that never ran, such as an empty loop or an uncalled
  // function.
  for (size_t i = 0; i < code_.commands.size(); ++i) {
    if (code_.commands[i].kind == Kind::kLoad) MentionInputs(std::span(code_.commands).subspan(i));
    HP_RETURN_IF_ERROR(graph_.meter().Spend(kNanosecondsPerStep));
  }
  return std::move(graph_).Finish();
}

absl::Status Expander::Execute(const Command& command) {
  const int32_t argument = command.argument;
  switch (command.kind) {
    case Kind::kConstant:
      stack_.emplace_back(code_.constants[argument]);
      break;
    case Kind::kNone:
      stack_.emplace_back();
      break;
    case Kind::kEllipsis:
      stack_.emplace_back(Ellipsis{});
      break;
    case Kind::kLoad:
      return Load(command);
    case Kind::kAttribute:
      return Attribute(command);
    case Kind::kIndex:
      return Subscript(command);
    case Kind::kList:
      return Collect(Sequence::Kind::kList, argument);
    case Kind::kTuple:
      return Collect(Sequence::Kind::kTuple, argument);
    case Kind::kSlice:
      return Collect(Sequence::Kind::kSlice, argument);
    case Kind::kUnary:
      return PushResult(ApplyUnary(graph_, static_cast<Operator>(argument), Pop()));
    case Kind::kBinary:
      return Binary(static_cast<Operator>(argument));
    case Kind::kUpdate:
      return Update(static_cast<Operator>(argument));
    case Kind::kCall:
      return Call(command);
    case Kind::kStore:
      scopes_.Assign(argument, Pop());
      break;
    case Kind::kOutput:
      return Output(code_.names[argument]);
    case Kind::kUnpack:
      return UnpackTop(argument);
    case Kind::kDiscard:
      stack_.pop_back();
      break;
    case Kind::kDeclare:
      return Declare(code_.checks[argument]);
    case Kind::kReturn:
      Return();
      break;
    case Kind::kDefine: {
      const Code::Function& function = code_.functions[argument];
      scopes_.Define(function, Pop(function.default_count), next_);
      next_ = function.end;
      break;
    }
    case Kind::kLoop:
      return StartLoop(command);
    case Kind::kNextIteration:
      NextIteration();
      break;
  }
  return absl::OkStatus();
}

absl::Status Expander::CheckLimits() const {
  if (operations_ > kMaxOperations) {
    return Invalid("the program expands to more than the limit of ", kMaxOperations, " operations");
  }
  if (graph_.size() > kMaxGraphSize) {
    return Invalid("the program's operations expand to more than the limit of ", kMaxGraphSize,
                   " primitive ones");
  }
  if (steps_ > kMaxSteps) {
    return Invalid("expanding the program's calls, loops and lists takes more than the limit of ",
                   kMaxSteps, " steps");
  }
  return absl::OkStatus();
}

absl::Status Expander::Locate(const absl::Status& error) const {
  constexpr size_t kNameBytes = 40;
  std::vector<Context> contexts;
  for (const Activation& activation : activations_) {
    const Command& opener = *activation.opener;
    std::string what;
    if (opener.kind == Kind::kCall) {
      const absl::string_view name = code_.names[code_.calls[opener.argument].function];
      what = absl::StrCat("in ", name.substr(0, kNameBytes), "(), called");
    } else {
      const absl::string_view name = code_.names[code_.loops[opener.argument].variable];
      what = absl::StrCat("with ", name.substr(0, kNameBytes), " = ", activation.value.hint(),
                          " in the loop");
    }
    contexts.push_back({std::move(what), opener.position});
  }
  std::ranges::reverse(contexts);
  return source_.Locate(outer_.WithExample(error), position_, contexts);
}

Value Expander::Pop() {
  HP_DCHECK(!stack_.empty());
  Value top = std::move(stack_.back());
  stack_.pop_back();
  return top;
}

std::vector<Value> Expander::Pop(size_t count) {
  HP_DCHECK(count <= stack_.size());
  const auto first = stack_.end() - static_cast<ptrdiff_t>(count);
  std::vector<Value> values(std::make_move_iterator(first), std::make_move_iterator(stack_.end()));
  stack_.erase(first, stack_.end());
  return values;
}

absl::Status Expander::Push(absl::StatusOr<Value> value) {
  if (!value.ok()) return std::move(value).status();
  stack_.push_back(*std::move(value));
  return absl::OkStatus();
}

absl::Status Expander::PushResult(absl::StatusOr<Value> value) {
  if (value.ok() && value->tensor() != nullptr) ++operations_;
  if (value.ok() && value->sequence() != nullptr) {
    steps_ += kStepsToAllocate + std::ssize(value->sequence()->items());
  }
  return Push(std::move(value));
}

void Expander::ChargeForLists(std::span<const Value> values) {
  for (const Value& value : values) {
    if (const Sequence* sequence = value.sequence()) steps_ += sequence->total_items();
  }
}

absl::Status Expander::Collect(Sequence::Kind kind, size_t count) {
  steps_ += kStepsToAllocate;
  absl::StatusOr<Value> sequence =
      MakeSequence(kind, std::span(stack_).last(count), graph_.meter());
  stack_.resize(stack_.size() - count);
  return Push(std::move(sequence));
}

absl::Status Expander::Binary(Operator op) {
  const Value right = Pop();
  const Value left = Pop();
  return PushResult(ApplyBinary(graph_, op, left, right));
}

absl::Status Expander::Update(Operator op) {
  const Value right = Pop();
  const Value left = Pop();
  if (left.mutable_list() == nullptr) return PushResult(ApplyUpdate(graph_, op, left, right));
  // Counts only the appended items as steps, so that building a list takes linear time.
  if (right.list() != nullptr) steps_ += std::ssize(right.list()->items());
  return Push(ApplyUpdate(graph_, op, left, right));
}

absl::Status Expander::Call(const Command& command) {
  const Code::Call& call = code_.calls[command.argument];
  steps_ += kStepsToAllocate + scopes_.reach();
  if (const Closure* callee = scopes_.FindFunction(call.function)) return Enter(*callee, command);
  const absl::string_view name = code_.names[call.function];
  if (const Builtin* builtin = FindBuiltin(name)) return CallBuiltin(*builtin, call);
  return UnknownFunction(name);
}

absl::Status Expander::CallBuiltin(const Builtin& builtin, const Code::Call& call) {
  const absl::StatusOr<std::vector<Value>> arguments =
      BindArguments(builtin.parameters, builtin.defaults, Pop(call.argument_count), call.keywords);
  if (!arguments.ok()) return InFunction(builtin.name, arguments.status());
  ChargeForLists(*arguments);
  graph_.set_origin(builtin.composite ? builtin.name : "");
  absl::StatusOr<Value> result = builtin.body(graph_, *arguments);
  graph_.set_origin("");
  if (!result.ok()) return InFunction(builtin.name, result.status());
  if (!result->is_constant()) ++operations_;
  return Push(std::move(result));
}

absl::Status Expander::Enter(const Closure& callee, const Command& command) {
  const Code::Call& call = code_.calls[command.argument];
  const Code::Function& function = *callee.function;
  const absl::string_view name = code_.names[function.name];
  if (scopes_.IsRunning(function)) {
    return Invalid(Quote(name), " calls itself, and the language has no recursion");
  }
  if (scopes_.depth() == kMaxNesting) {
    return Invalid("calls are nested more than ", kMaxNesting, " deep");
  }
  steps_ += std::ssize(function.parameters) * (1 + std::ssize(call.keywords)) +
            static_cast<int64_t>(scopes_.depth() / 32);
  absl::StatusOr<std::vector<Value>> arguments = BindArguments(
      function.parameter_names, callee.defaults, Pop(call.argument_count), call.keywords);
  if (!arguments.ok()) return InFunction(name, arguments.status());

  activations_.push_back({.opener = &command, .resume = next_});
  next_ = callee.body;
  scopes_.Enter(callee);
  for (size_t i = 0; i < arguments->size(); ++i) {
    scopes_.Assign(function.parameters[i], std::move((*arguments)[i]));
  }
  return absl::OkStatus();
}

// The result stays on the stack.
void Expander::Return() {
  while (activations_.back().opener->kind == Kind::kLoop) activations_.pop_back();
  next_ = activations_.back().resume;
  activations_.pop_back();
  scopes_.Leave();
}

absl::Status Expander::StartLoop(const Command& command) {
  const Code::Loop& loop = code_.loops[command.argument];
  HP_ASSIGN_OR_RETURN(const SymRange bounds, ToRange(graph_, Pop(loop.bound_count)));
  // The loop is unrolled, so its number of turns is fixed. Its values may still follow a size.
  const int64_t turns = bounds.size().Specialize();
  if (turns > kMaxLoopTurns - turns_) {
    return Invalid("with this loop of ", turns, " turns the program passes the limit of ",
                   kMaxLoopTurns, " loop turns");
  }
  turns_ += turns;
  if (turns == 0) {
    next_ = loop.end;
    return absl::OkStatus();
  }
  activations_.push_back({&command, next_, bounds.start, bounds.step, turns});
  scopes_.Assign(loop.variable, Value::OfSize(bounds.start));
  return absl::OkStatus();
}

void Expander::NextIteration() {
  Activation& loop = activations_.back();
  if (--loop.turns_left == 0) {
    activations_.pop_back();
    return;
  }
  loop.value += loop.step;
  scopes_.Assign(code_.loops[loop.opener->argument].variable, Value::OfSize(loop.value));
  next_ = loop.resume;
}

absl::Status Expander::UnpackTop(int64_t count) {
  const Value whole = Pop();
  HP_ASSIGN_OR_RETURN(const std::vector<Value> parts, Unpack(graph_, whole, count));
  if (whole.tensor() != nullptr) operations_ += count;
  stack_.insert(stack_.end(), parts.rbegin(), parts.rend());
  return absl::OkStatus();
}

absl::Status Expander::Output(absl::string_view name) {
  const Value value = Pop();
  HP_ASSIGN_OR_RETURN(const NodeId node, ToTensor(graph_, value, "the output " + Quote(name)));
  graph_.Output(name, node, value.tensor() != nullptr && value.tensor()->is_cast);
  return absl::OkStatus();
}

}  // namespace halfpipe::language
