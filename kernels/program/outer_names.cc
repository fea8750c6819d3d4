#include "kernels/program/outer_names.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/program/diagnostics.h"

namespace halfpipe::language {
namespace {

constexpr auto kConstants = std::to_array<std::pair<absl::string_view, double>>({
    {"inf", std::numeric_limits<double>::infinity()},
    {"nan", std::numeric_limits<double>::quiet_NaN()},
    {"pi", std::numbers::pi},
});

// The first `count` parts of a dotted name.
absl::string_view FirstParts(absl::string_view name, int64_t count) {
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '.' && --count == 0) return name.substr(0, i);
  }
  return name;
}

}  // namespace

Value OuterNames::Find(absl::string_view name) {
  if (const auto found = found_.find(name); found != found_.end()) return found->second;
  std::string key(name);
  Value value = Resolve(key);
  found_.emplace(std::move(key), value);
  return value;
}

void OuterNames::Mention(absl::string_view name) {
  if (inputs_.contains(std::string(name))) Find(name);
}

Value OuterNames::Resolve(const std::string& name) {
  if (const auto input = inputs_.find(name); input != inputs_.end()) {
    return Value(TensorValue{graph_.Bind({name, /*resident=*/false, input->second}), true});
  }
  for (const auto& [spelling, value] : kConstants) {
    if (spelling == name) return Value(Constant(value));
  }
  if (std::optional<TensorType> type = residents_.Find(name)) {
    return Value(TensorValue{graph_.Bind({name, /*resident=*/true, *std::move(type)}), true});
  }
  return Value(Prefix{name, /*known=*/residents_.HasPrefix(name + ".")});
}

absl::string_view OuterNames::KnownStart(absl::string_view name) const {
  size_t known = 0;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '.') continue;
    if (!residents_.HasPrefix(name.substr(0, i + 1))) break;
    known = i + 1;
  }
  return name.substr(0, known);
}

absl::Status OuterNames::NotFound(absl::string_view name,
                                  std::span<const absl::string_view> variables) const {
  const absl::string_view root = FirstParts(name, 1);
  const absl::string_view start = KnownStart(name);
  NearestName nearest;
  if (start.empty()) {
    for (const absl::string_view variable : variables) nearest.Consider(root, variable);
    for (const auto& [input, type] : inputs_) nearest.Consider(root, input);
  }
  // The name may have been meant as a prefix, so longer ones also count by their first parts.
  const int64_t parts = std::ranges::count(name, '.') + 1;
  residents_.ForEachName(start, [&](absl::string_view resident) {
    return nearest.Consider(name, resident) && nearest.Consider(name, FirstParts(resident, parts));
  });
  for (const absl::string_view constant : {"inf", "nan", "pi", "True", "False", "None"}) {
    // Being short, these are near to any short name, so only a change of letter case counts.
    if (absl::EqualsIgnoreCase(root, constant)) nearest.Consider(constant, constant);
  }

  std::string message = absl::StrCat(Quote(name), " is no variable, input or resident tensor");
  if (root != name && (root == "np" || root == "numpy" || root == "torch" || root == "math")) {
    absl::StrAppend(&message, "; the language has no modules, so write inf, nan, pi or None");
  } else if (root != name && nearest.best() == root) {
    absl::StrAppend(&message, "; ", Quote(root), " has only .T, .mT and .shape");
  } else if (!nearest.best().empty()) {
    absl::StrAppend(&message, "; the nearest name is ", Quote(nearest.best()));
  }
  return absl::NotFoundError(message);
}

absl::Status OuterNames::WithExample(const absl::Status& error) const {
  const auto prefix = error.GetPayload(kPrefixPayload);
  if (!prefix.has_value()) return error;
  std::string message(error.message());
  residents_.ForEachName(std::string(*prefix) + ".", [&](absl::string_view resident) {
    absl::StrAppend(&message, " such as ", Quote(resident));
    return false;
  });
  return {error.code(), message};
}

}  // namespace halfpipe::language
