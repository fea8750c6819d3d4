#include "kernels/compiler/expand/expander.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/functions/operators.h"
#include "kernels/compiler/functions/python_values.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

using Kind = Command::Kind;

bool IsStarred(const Value& value) {
  return value.sequence() != nullptr && value.sequence()->kind() == Sequence::Kind::kStarred;
}

}  // namespace

absl::StatusOr<Graph> Expander::Run() && {
  constexpr int64_t kNanosecondsPerStep = 60;
  while (next_ < code_->commands.size()) {
    const Command& command = code_->commands[next_++];
    if (!prelude_call_) position_ = command.position;
    graph_.set_position(position_);
    const int64_t steps_before = steps_++;
    const absl::Status done = Execute(command);
    HP_RETURN_IF_ERROR(graph_.meter().Spend((steps_ - steps_before) * kNanosecondsPerStep));
    if (!done.ok()) return Locate(done);
    if (const absl::Status within = CheckLimits(); !within.ok()) return Locate(within);
  }
  // An input counts as named even in code that never ran, such as an empty loop or an uncalled
  // function.
  for (size_t i = 0; i < code_->commands.size(); ++i) {
    if (code_->commands[i].kind == Kind::kLoad)
      MentionInputs(std::span(code_->commands).subspan(i));
    HP_RETURN_IF_ERROR(graph_.meter().Spend(kNanosecondsPerStep));
  }
  return std::move(graph_).Finish();
}

absl::Status Expander::Execute(const Command& command) {
  const int32_t argument = command.argument;
  switch (command.kind) {
    case Kind::kConstant:
      stack_.emplace_back(code_->constants[argument]);
      break;
    case Kind::kString:
      stack_.emplace_back(Text{code_->names[argument]});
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
    case Kind::kStarred:
      return Star();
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
      return Output(code_->names[argument]);
    case Kind::kOutputByName:
      return OutputByName();
    case Kind::kUnpack:
      return UnpackTop(argument);
    case Kind::kAppend: {
      const Value item = Pop();
      return stack_.back().mutable_list()->Extend({&item, 1});
    }
    case Kind::kDiscard:
      stack_.pop_back();
      break;
    case Kind::kDeclare:
      return Declare(code_->checks[argument]);
    case Kind::kReturn:
      Return();
      break;
    case Kind::kFail:
      return Fail();
    case Kind::kJump:
      next_ = argument;
      break;
    case Kind::kJumpIfFalse:
    case Kind::kJumpIfTrue:
    case Kind::kAnd:
    case Kind::kOr:
      return Branch(command);
    case Kind::kDefine: {
      const Code::Function& function = code_->functions[argument];
      scopes_.Define(function, Pop(function.default_count), next_);
      next_ = function.end;
      break;
    }
    case Kind::kLoop:
      return StartLoop(command);
    case Kind::kNextIteration:
      return NextIteration();
    case Kind::kBreak:
      EndLoop();
      break;
  }
  return absl::OkStatus();
}

absl::Status Expander::CheckLimits() const {
  if (operations_ > kMaxOperations) {
    return Invalid("the program expands to more than the limit of ", kMaxOperations, " operations");
  }
  if (turns_ > kMaxLoopTurns) {
    return Invalid("the program passes the limit of ", kMaxLoopTurns, " loop turns");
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

absl::Status Expander::Locate(absl::Status error) const {
  constexpr size_t kNameBytes = 40;
  std::span<const Activation> own = activations_;
  if (prelude_call_) {
    own = own.first(prelude_call_->depth);
    if (absl::IsInvalidArgument(error))
      error = Invalid(Describe(*prelude_call_), ": ", error.message());
  }
  std::vector<Context> contexts;
  for (const Activation& activation : own) {
    const Command& opener = *activation.opener;
    std::string what;
    if (opener.kind == Kind::kCall) {
      const absl::string_view name = program_.names[program_.calls[opener.argument].function];
      what = absl::StrCat("in ", name.substr(0, kNameBytes), "(), called");
    } else {
      const Symbol variable = program_.loops[opener.argument].variable;
      what = absl::StrCat(
          "with ", variable < 0 ? "the item" : program_.names[variable].substr(0, kNameBytes),
          " = ", AsWritten(graph_, activation.current), " in the loop");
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

absl::StatusOr<std::vector<Value>> Expander::PopItems(size_t count, MemoryCharge& charge) {
  std::vector<Value> written = Pop(count);
  if (std::ranges::none_of(written, IsStarred)) return written;
  Sequence all(Sequence::Kind::kTuple, graph_.meter());
  for (const Value& value : written) {
    HP_RETURN_IF_ERROR(
        all.Extend(IsStarred(value) ? value.sequence()->items() : Arguments(&value, 1)));
  }
  charge.Add(std::ssize(all.items()) * kBytes<Value>);
  HP_RETURN_IF_ERROR(graph_.meter().Spend(0));
  return std::vector(all.items().begin(), all.items().end());
}

absl::Status Expander::Push(absl::StatusOr<Value> value) {
  if (!value.ok()) return std::move(value).status();
  stack_.push_back(*std::move(value));
  return absl::OkStatus();
}

absl::Status Expander::PushResult(absl::StatusOr<Value> value) {
  if (value.ok() && value->tensor() != nullptr) CountOperations(1);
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
  if (std::ranges::any_of(std::span(stack_).last(count), IsStarred)) {
    MemoryCharge charge(graph_.meter());
    HP_ASSIGN_OR_RETURN(const std::vector<Value> items, PopItems(count, charge));
    return Push(MakeSequence(kind, items, graph_.meter()));
  }
  absl::StatusOr<Value> sequence =
      MakeSequence(kind, std::span(stack_).last(count), graph_.meter());
  stack_.resize(stack_.size() - count);
  return Push(std::move(sequence));
}

absl::Status Expander::Star() {
  return PushResult(ItemsOf(graph_, Pop(), Sequence::Kind::kStarred));
}

absl::Status Expander::Binary(Operator op) {
  const Value right = Pop();
  const Value left = Pop();
  // Joining and repeating are counted by the list that they make. The others walk their lists.
  if (left.list() == nullptr || right.list() == nullptr || op != Operator::kAdd) {
    ChargeForLists({&left, 1});
    ChargeForLists({&right, 1});
  }
  return PushResult(ApplyBinary(graph_, op, left, right));
}

absl::Status Expander::Update(Operator op) {
  const Value right = Pop();
  const Value left = Pop();
  if (left.mutable_list() == nullptr) {
    if (left.tensor() != nullptr) ChargeForLists({&right, 1});
    return PushResult(ApplyUpdate(graph_, op, left, right));
  }
  // Counts only the appended items as steps, so that building a list takes linear time.
  if (right.list() != nullptr) steps_ += std::ssize(right.list()->items());
  return Push(ApplyUpdate(graph_, op, left, right));
}

absl::Status Expander::UnpackTop(int64_t count) {
  const Value whole = Pop();
  HP_ASSIGN_OR_RETURN(const Value unpacked, Unpack(graph_, whole, count));
  if (whole.tensor() != nullptr) CountOperations(count);
  const Arguments parts = unpacked.list()->items();
  stack_.insert(stack_.end(), parts.rbegin(), parts.rend());
  return absl::OkStatus();
}

absl::Status Expander::Output(absl::string_view name) {
  const Value value = Pop();
  if (!output_names_.emplace(name).second) return absl::OkStatus();
  ChargeForLists({&value, 1});
  const auto is_tensor = [](const Value& item) { return item.tensor() != nullptr; };
  const bool is_bare_tuple = code_->commands[next_ - 2].kind == Kind::kTuple;
  if (is_bare_tuple && value.list() != nullptr &&
      std::ranges::any_of(value.list()->items(), is_tensor)) {
    return Invalid("an expression gives one output; for several, write 'return a, b'");
  }
  HP_ASSIGN_OR_RETURN(const NodeId node, ToTensor(graph_, value, "the output " + Quote(name)));
  graph_.Output(name, node, value.tensor() != nullptr && value.tensor()->is_cast);
  return absl::OkStatus();
}

absl::Status Expander::OutputByName() {
  const Value& value = stack_.back();
  if (value.prefix() != nullptr) return WrongKind(graph_, value, "an output", "a tensor");
  if (value.tensor() == nullptr || !value.tensor()->named) return Invalid(kUnnamedOutput);
  const std::string name(graph_.BoundName(value.tensor()->node));
  // A name without a dot, picked from a list, may also be that of a variable with another value.
  return absl::StrContains(name, '.') ? Output(name) : Invalid(kUnnamedOutput);
}

}  // namespace halfpipe::language
