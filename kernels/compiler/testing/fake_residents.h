// Resident types for tests.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/compiler/expand/compile.h"

namespace halfpipe {

struct FakeResidents final : ResidentTypes {
  FakeResidents() = default;
  explicit FakeResidents(InputTypes initial) : types(std::move(initial)) {}

  std::optional<TensorType> Find(absl::string_view name) const override {
    const auto found = types.find(std::string(name));
    return found == types.end() ? std::nullopt : std::optional(found->second);
  }

  bool HasPrefix(absl::string_view prefix) const override {
    const auto first = types.lower_bound(std::string(prefix));
    return first != types.end() && absl::StartsWith(first->first, prefix);
  }

  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override {
    for (auto entry = types.lower_bound(std::string(prefix)); entry != types.end(); ++entry) {
      if (!absl::StartsWith(entry->first, prefix) || !visit(entry->first)) return;
    }
  }

  InputTypes types;
};

}  // namespace halfpipe
