#include "kernels/compiler/expand/outer_names.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/compiler/expand/free_names.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/library/advice.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

// The first `count` parts of a dotted name.
absl::string_view FirstParts(absl::string_view name, int64_t count) {
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '.' && --count == 0) return name.substr(0, i);
  }
  return name;
}

absl::Status MissingName(absl::string_view name, absl::string_view message) {
  absl::Status error = absl::NotFoundError(message);
  error.SetPayload(kMissingNamePayload, absl::Cord(name));
  return error;
}

}  // namespace

Value OuterNames::Find(absl::string_view name) {
  if (const auto found = found_.find(name); found != found_.end()) return found->second;
  // The name is stored twice: in the map's key and in a Prefix.
  charge_.Add(kGrowingBytes<decltype(found_)::value_type> + kBytes<Prefix> + 2 * std::ssize(name) +
              3 * kAllocationOverhead);
  constexpr int64_t kNanosecondsPerLookup = 1500;
  graph_.meter().Spend(kNanosecondsPerLookup).IgnoreError();
  std::string key(name);
  Value value = Resolve(key);
  found_.emplace(std::move(key), value);
  return value;
}

bool OuterNames::Has(absl::string_view name) {
  const Value value = Find(name);
  return value.tensor() != nullptr || (value.prefix() != nullptr && value.prefix()->known);
}

bool OuterNames::MentionInput(const std::string& name) {
  if (!inputs_.contains(name)) return false;
  Find(name);
  return true;
}

bool OuterNames::HasInputUnder(absl::string_view name) const {
  const std::string prefix = absl::StrCat(name, ".");
  const auto first = inputs_.lower_bound(prefix);
  return first != inputs_.end() && first->first.starts_with(prefix);
}

bool OuterNames::HasTensorUnder(absl::string_view name) const {
  return HasInputUnder(name) || residents_.HasPrefix(absl::StrCat(name, "."));
}

void OuterNames::ForEachName(absl::string_view prefix,
                             const std::function<bool(absl::string_view)>& visit) const {
  for (auto input = inputs_.lower_bound(std::string(prefix));
       input != inputs_.end() && absl::StartsWith(input->first, prefix); ++input) {
    if (!visit(input->first)) return;
  }
  residents_.ForEachName(prefix, visit);
}

Value OuterNames::Bind(Binding binding) {
  SizeTrace* trace =
      variable_.trace != nullptr && variable_.includes(binding) ? variable_.trace : nullptr;
  return Value(TensorValue{.node = graph_.Bind(std::move(binding), trace), .named = true});
}

Value OuterNames::Resolve(const std::string& name) {
  if (const auto input = inputs_.find(name); input != inputs_.end()) {
    return Bind({name, /*resident=*/false, input->second});
  }
  // Inputs take precedence. Otherwise another client's resident `w` would turn `w[0]`, meant as the
  // input `w.0`, into a row of that tensor.
  if (HasInputUnder(name)) return Value(Prefix{name, /*known=*/true});
  // Of the names that stand for a value, only these three come before a resident tensor.
  const std::optional<Value> spelled = FindNamedValue(name);
  if (spelled && (name == "inf" || name == "nan" || name == "pi")) return *spelled;
  if (std::optional<TensorType> type = residents_.Find(name)) {
    return Bind({name, /*resident=*/true, *std::move(type)});
  }
  const bool known = residents_.HasPrefix(name + ".");
  return spelled && !known ? *spelled : Value(Prefix{name, known});
}

absl::string_view OuterNames::KnownStart(absl::string_view name) const {
  size_t known = 0;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '.') continue;
    if (!HasTensorUnder(name.substr(0, i))) break;
    known = i + 1;
  }
  return name.substr(0, known);
}

absl::Status OuterNames::NotFound(absl::string_view name,
                                  std::span<const absl::string_view> variables) const {
  const absl::string_view root = FirstParts(name, 1);
  const absl::string_view start = KnownStart(name);
  NearestName nearest(graph_.meter());
  if (start.empty()) {
    for (const absl::string_view variable : variables) nearest.Consider(root, variable);
    for (const auto& [input, type] : inputs_) {
      if (!absl::StrContains(input, '.')) nearest.Consider(root, input);
    }
  }
  // The name may have been meant as a prefix, so each tensor is also compared by its first parts.
  const int64_t parts = std::ranges::count(name, '.') + 1;
  ForEachName(start, [&](absl::string_view tensor) {
    return nearest.Consider(name, tensor) && nearest.Consider(name, FirstParts(tensor, parts));
  });
  for (const absl::string_view constant : {"inf", "nan", "pi", "True", "False", "None"}) {
    // These are so short that they are near any short name, so they are suggested only for a
    // difference in letter case.
    if (absl::EqualsIgnoreCase(root, constant)) nearest.Consider(constant, constant);
  }

  std::string message = absl::StrCat(Quote(name), " is no variable, input or resident tensor");
  if (const std::string advice = AdviceForName(name); !advice.empty()) {
    absl::StrAppend(&message, advice);
  } else if (root != name && nearest.best() == root) {
    absl::StrAppend(&message, "; ", Quote(root), " has only ", kTensorAttributes,
                    FindMethod(name.substr(root.size() + 1)) != nullptr
                        ? "; a method needs its parentheses"
                        : "");
  } else if (!nearest.best().empty()) {
    absl::StrAppend(&message, "; the nearest name is ", Quote(nearest.best()));
  }
  return MissingName(name, message);
}

absl::Status OuterNames::WithExample(const absl::Status& error) const {
  const auto prefix = error.GetPayload(kPrefixPayload);
  if (!prefix.has_value()) return error;
  std::string message(error.message());
  ForEachName(std::string(*prefix) + ".", [&](absl::string_view tensor) {
    absl::StrAppend(&message, " such as ", Quote(tensor));
    return false;
  });
  return MissingName(std::string(*prefix), message);
}

}  // namespace halfpipe::language
