// Runs parsed code, expanding calls and loops, to build its graph.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/expand/outer_names.h"
#include "kernels/compiler/expand/scopes.h"
#include "kernels/compiler/functions/builtins.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

class Expander {
 public:
  Expander(const Source& source, const Code& code, const InputTypes& inputs,
           const ResidentTypes& residents, const VariableSizes& variable, CompileMeter& meter)
      : source_(source), code_(code), graph_(meter), outer_(inputs, residents, variable, graph_) {}

  absl::StatusOr<Graph> Run() &&;

 private:
  // A call or a loop in progress.
  struct Activation {
    const Command* opener = nullptr;  // a kCall or a kLoop
    size_t resume = 0;                // the command after the opener
    // The rest is used by loops only.
    SymInt value = 0;
    int64_t step = 0;
    int64_t turns_left = 0;
  };

  absl::Status Execute(const Command& command);
  absl::Status CheckLimits() const;
  absl::Status Locate(const absl::Status& error) const;

  Value Pop();
  std::vector<Value> Pop(size_t count);
  absl::Status Push(absl::StatusOr<Value> value);
  // Pushes the result of an operator, call or subscript, and counts it if it is tensor work.
  absl::Status PushResult(absl::StatusOr<Value> value);
  // Counts the steps needed to walk any lists among `values`.
  void ChargeForLists(std::span<const Value> values);

  // These are in expander_names.cc.
  absl::Status Load(const Command& command);
  absl::Status Attribute(const Command& command);
  absl::Status Subscript(const Command& command);
  absl::Status PushOuterName(absl::string_view name, const Command& command);
  // `commands` starts by spelling a name, which may be dotted. Binds each input that is that name
  // or a prefix of it.
  void MentionInputs(std::span<const Command> commands);
  absl::Status UnknownName(absl::string_view name);
  absl::Status UnknownFunction(absl::string_view name) const;
  absl::Status Declare(const Code::Check& check);

  // Replaces the top `count` values with a sequence of them.
  absl::Status Collect(Sequence::Kind kind, size_t count);
  absl::Status Binary(Operator op);
  absl::Status Update(Operator op);
  absl::Status Call(const Command& command);
  absl::Status CallBuiltin(const Builtin& builtin, const Code::Call& call);
  absl::Status Enter(const Closure& callee, const Command& command);
  void Return();
  absl::Status StartLoop(const Command& command);
  void NextIteration();
  absl::Status UnpackTop(int64_t count);
  absl::Status Output(absl::string_view name);

  const Source& source_;
  const Code& code_;
  GraphBuilder graph_;
  OuterNames outer_;
  Scopes scopes_;

  size_t next_ = 0;
  std::vector<Value> stack_;
  std::vector<Activation> activations_;
  // Where an error would point.
  Position position_ = 0;
  // In the dotted name being read, the position of the first part that matches nothing.
  Position unknown_part_ = 0;

  int64_t operations_ = 0;
  int64_t turns_ = 0;
  // Work of all kinds, in units of about one command.
  int64_t steps_ = 0;
};

}  // namespace halfpipe::language
