// The names that a program does not define: inputs, constants and resident tensors.
#pragma once

#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/program/compile.h"
#include "kernels/program/value.h"

namespace halfpipe::language {

// Binds each tensor once. A name that is nothing gives a Prefix that is not `known`.
class OuterNames {
 public:
  OuterNames(const InputTypes& inputs, const ResidentTypes& residents, GraphBuilder& graph)
      : inputs_(inputs), residents_(residents), graph_(graph) {}

  // `name` may be dotted.
  Value Find(absl::string_view name);
  // Binds `name` if it is an input, whether or not anything reads it.
  void Mention(absl::string_view name);

  // The error for a name that is nothing, with the nearest one among these and `variables`.
  absl::Status NotFound(absl::string_view name, std::span<const absl::string_view> variables) const;
  // Adds a tensor's name to an error about a prefix in a tensor's place. Others pass unchanged.
  absl::Status WithExample(const absl::Status& error) const;

 private:
  Value Resolve(const std::string& name);
  // The longest start of `name`, up to and with a dot, that resident names share.
  absl::string_view KnownStart(absl::string_view name) const;

  const InputTypes& inputs_;
  const ResidentTypes& residents_;
  GraphBuilder& graph_;
  absl::flat_hash_map<std::string, Value> found_;
};

}  // namespace halfpipe::language
