// The names that a program does not define: inputs, constants, types and resident tensors.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// Looks names up, and binds each tensor once. An unknown name gives a Prefix that is not `known`.
class OuterNames {
 public:
  OuterNames(const InputTypes& inputs, const ResidentTypes& residents,
             const VariableSizes& variable, GraphBuilder& graph)
      : inputs_(inputs),
        residents_(residents),
        variable_(variable),
        graph_(graph),
        charge_(graph.meter()) {}

  // `name` may be dotted.
  Value Find(absl::string_view name);
  // Whether `name` is that of a tensor, or the start of one's.
  bool Has(absl::string_view name);
  // Binds `name` if it is an input, whether or not anything reads it, and returns whether it is.
  bool MentionInput(const std::string& name);
  // Whether an input's name continues `name` with a dot.
  bool HasInputUnder(absl::string_view name) const;

  // The error for an unknown name. It suggests the nearest of the outer names and `variables`.
  absl::Status NotFound(absl::string_view name, std::span<const absl::string_view> variables) const;
  // If `error` says that a name prefix was used as a tensor, adds an example of a full name to it.
  // Other errors pass unchanged.
  absl::Status WithExample(const absl::Status& error) const;

 private:
  Value Resolve(const std::string& name);
  Value Bind(Binding binding);
  // Whether an input's or a resident tensor's name continues `name` with a dot.
  bool HasTensorUnder(absl::string_view name) const;
  // Visits the inputs and then the resident tensors under `prefix`, until `visit` returns false.
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const;
  // The longest prefix of `name` that ends in a dot and also starts the name of some tensor.
  absl::string_view KnownStart(absl::string_view name) const;

  const InputTypes& inputs_;
  const ResidentTypes& residents_;
  const VariableSizes& variable_;
  GraphBuilder& graph_;
  MemoryCharge charge_;
  absl::flat_hash_map<std::string, Value> found_;
};

}  // namespace halfpipe::language
