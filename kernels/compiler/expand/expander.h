// Runs parsed code, expanding calls and loops, to build its graph.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/expand/outer_names.h"
#include "kernels/compiler/expand/scopes.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

class Expander {
 public:
  Expander(const Source& source, const Code& code, const InputTypes& inputs,
           const ResidentTypes& residents, const VariableSizes& variable, CompileMeter& meter)
      : source_(source),
        program_(code),
        graph_(meter),
        outer_(inputs, residents, variable, graph_),
        code_(&code) {}

  absl::StatusOr<Graph> Run() &&;

 private:
  // What an allocation costs, in steps.
  static constexpr int64_t kStepsToAllocate = 2;

  // A call or a loop in progress.
  struct Activation {
    const Command* opener = nullptr;  // a kCall or a kLoop
    size_t resume = 0;                // the command after the opener
    // The rest is used by loops only. One goes over `items`, or if that is None over a range.
    Value items;
    SymInt start = 0;
    int64_t step = 0;
    int64_t turns = 0;
    int64_t turn = 0;
    Value current;
  };
  // The program's own call of the prelude function that is running. Whatever happens inside is
  // reported, labelled and counted as that one call.
  struct PreludeCall {
    absl::string_view name;
    const Code::Call* call = nullptr;
    std::vector<Value> arguments;
    size_t depth = 0;  // the activations outside it
  };

  absl::Status Execute(const Command& command);
  absl::Status CheckLimits() const;
  absl::Status Locate(absl::Status error) const;

  Value Pop();
  std::vector<Value> Pop(size_t count);
  // The same, with the items of each `*list` in its place.
  absl::StatusOr<std::vector<Value>> PopItems(size_t count, MemoryCharge& charge);
  absl::Status Push(absl::StatusOr<Value> value);
  // Pushes the result of an operator or subscript, and counts it if it is tensor work.
  absl::Status PushResult(absl::StatusOr<Value> value);
  void CountOperations(int64_t count) { operations_ += prelude_call_ ? 0 : count; }
  // Counts the steps needed to walk any lists among `values`.
  void ChargeForLists(std::span<const Value> values);

  // Replaces the top `count` values with a sequence of them.
  absl::Status Collect(Sequence::Kind kind, size_t count);
  absl::Status Star();
  absl::Status Binary(Operator op);
  absl::Status Update(Operator op);
  absl::Status UnpackTop(int64_t count);
  // A name that is given twice is one output.
  absl::Status Output(absl::string_view name);
  absl::Status OutputByName();

  // These are in expander_control.cc.
  absl::Status Branch(const Command& command);
  absl::Status Fail();
  absl::Status StartLoop(const Command& command);
  // Pushes the innermost loop's next item, or ends that loop.
  absl::Status NextIteration();
  void EndLoop();

  // These are in expander_calls.cc.
  absl::Status Call(const Command& command);
  absl::Status CallMethod(const Command& command, std::vector<Value> arguments);
  absl::Status CallBuiltin(const Builtin& builtin, const Command& command,
                           std::vector<Value> arguments);
  absl::Status CallOwn(const Closure& callee, const Command& command, Arguments arguments);
  void Enter(const Command& command, const Closure& callee, std::vector<Value> arguments);
  void Return();
  absl::Status UnknownFunction(absl::string_view name, bool may_be_own) const;
  // As in "var(f16[2, 3], axis=5)".
  std::string Describe(const PreludeCall& call) const;

  // These are in expander_names.cc.
  absl::Status Load(const Command& command);
  absl::Status Attribute(const Command& command);
  absl::Status Subscript(const Command& command);
  // `start_is_known` tells whether some tensor's name has all the parts before the last.
  absl::Status PushOuterName(absl::string_view name, const Command& command,
                             bool start_is_known = true);
  // `commands` starts by spelling a name, which may be dotted. Binds each input that is that name
  // or a prefix of it.
  void MentionInputs(std::span<const Command> commands);
  absl::Status UnknownName(absl::string_view name);
  absl::Status Declare(const Code::Check& check);

  const Source& source_;
  const Code& program_;
  GraphBuilder graph_;
  OuterNames outer_;
  Scopes scopes_;

  // The program or the prelude, and the next command of it.
  const Code* code_;
  size_t next_ = 0;
  std::vector<Value> stack_;
  std::vector<Activation> activations_;
  std::optional<PreludeCall> prelude_call_;
  absl::flat_hash_set<std::string> output_names_;
  // Where in the program an error would point.
  Position position_ = 0;
  // In the dotted name being read, the position of the first part that matches nothing.
  Position unknown_part_ = 0;

  int64_t operations_ = 0;
  int64_t turns_ = 0;
  // Work of all kinds, in units of about one command.
  int64_t steps_ = 0;
};

}  // namespace halfpipe::language
