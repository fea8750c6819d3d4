// The commands that branch and loop.
#include <algorithm>
#include <string>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/expander.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/functions/python_values.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {

absl::Status Expander::Branch(const Command& command) {
  using enum Command::Kind;
  HP_ASSIGN_OR_RETURN(const bool holds, IsTrue(graph_, stack_.back()));
  const bool jumps = holds == (command.kind == kJumpIfTrue || command.kind == kOr);
  if (!jumps || (command.kind != kAnd && command.kind != kOr)) stack_.pop_back();
  if (jumps) next_ = command.argument;
  return absl::OkStatus();
}

// A message that is a tuple with strings in it is joined, as in ("axis ", i, " is empty").
absl::Status Expander::Fail() {
  const Value message = Pop();
  const Sequence* list = message.list();
  const bool has_parts = list != nullptr && std::ranges::any_of(list->items(), &Value::text);
  std::string text;
  for (const Value& part : has_parts ? list->items() : Arguments(&message, 1)) {
    if (text.size() > kMaxMessageBytes) break;
    absl::StrAppend(&text, part.text() != nullptr ? std::string(part.text()->characters)
                                                  : AsWritten(graph_, part));
  }
  return Invalid(text);
}

absl::Status Expander::StartLoop(const Command& command) {
  const Code::Loop& written = code_->loops[command.argument];
  Activation loop{.opener = &command, .resume = next_};
  // The loop is unrolled, so its number of turns is fixed. Its values may still follow a size.
  if (written.bound_count > 0) {
    HP_ASSIGN_OR_RETURN(const SymRange bounds, ToRange(graph_, Pop(written.bound_count)));
    loop.start = bounds.start;
    loop.step = bounds.step;
    loop.turns = bounds.size().Specialize();
  } else {
    loop.items = Pop();
    HP_ASSIGN_OR_RETURN(const SymInt length, LengthOf(graph_, loop.items));
    loop.turns = length.Specialize();
  }
  if (!prelude_call_ && loop.turns > kMaxLoopTurns - turns_) {
    return Invalid("with this loop of ", loop.turns, " turns the program passes the limit of ",
                   kMaxLoopTurns, " loop turns");
  }
  activations_.push_back(std::move(loop));
  return NextIteration();
}

absl::Status Expander::NextIteration() {
  Activation& loop = activations_.back();
  // As in Python, the loop goes on to any items that its body appends.
  if (const Sequence* list = loop.items.list()) loop.turns = std::ssize(list->items());
  if (loop.turn == loop.turns) {
    EndLoop();
    return absl::OkStatus();
  }
  if (!prelude_call_) ++turns_;
  if (loop.items.is_none()) {
    if (loop.turn > 0) loop.start += loop.step;
    loop.current = Value::OfSize(loop.start);
  } else {
    HP_ASSIGN_OR_RETURN(loop.current, Index(graph_, loop.items, Value::OfSize(loop.turn)));
    if (loop.items.tensor() != nullptr) CountOperations(1);
  }
  ++loop.turn;
  next_ = loop.resume;
  return Push(loop.current);
}

void Expander::EndLoop() {
  next_ = code_->loops[activations_.back().opener->argument].end;
  activations_.pop_back();
}

}  // namespace halfpipe::language
