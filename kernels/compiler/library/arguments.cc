// Matches a call's arguments to parameters.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/library/advice.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

absl::string_view FirstName(absl::string_view parameter) {
  return parameter.substr(0, parameter.find('|'));
}

bool IsNamed(absl::string_view parameter, absl::string_view keyword) {
  if (parameter.size() <= keyword.size()) return parameter == keyword;
  return absl::c_any_of(absl::StrSplit(parameter, '|'),
                        [&](absl::string_view name) { return name == keyword; });
}

}  // namespace

std::string SignatureOf(std::span<const absl::string_view> parameters) {
  return absl::StrJoin(parameters, ", ", [](std::string* text, absl::string_view parameter) {
    absl::StrAppend(text, FirstName(parameter));
  });
}

absl::StatusOr<std::vector<Value>> BindArguments(absl::string_view function,
                                                 std::span<const absl::string_view> parameters,
                                                 std::span<const Value> defaults,
                                                 std::span<const Value> arguments,
                                                 std::span<const absl::string_view> keywords,
                                                 CompileMeter& meter) {
  const auto signature = [&] { return Quote(SignatureOf(parameters), 200); };
  const size_t required = parameters.size() - defaults.size();
  const size_t positional = arguments.size() - keywords.size();
  const auto starred = static_cast<size_t>(
      std::ranges::find(parameters, '*', &absl::string_view::front) - parameters.begin());
  absl::InlinedVector<const Value*, 4> given(parameters.size());
  Value others;
  if (starred < parameters.size()) {
    const auto rest = arguments.first(positional).subspan(std::min(starred, positional));
    HP_ASSIGN_OR_RETURN(others, MakeSequence(Sequence::Kind::kTuple, rest, meter));
    given[starred] = &others;
  } else if (positional > parameters.size()) {
    return Invalid("it takes ", defaults.empty() ? "" : "at most ",
                   Count(parameters.size(), "argument", "arguments"), ", not ", positional);
  }
  for (size_t i = 0; i < std::min(positional, starred); ++i) given[i] = &arguments[i];
  for (size_t i = 0; i < keywords.size(); ++i) {
    const auto is_named = [&](absl::string_view each) { return IsNamed(each, keywords[i]); };
    const auto index =
        static_cast<size_t>(std::ranges::find_if(parameters, is_named) - parameters.begin());
    if (index == parameters.size()) {
      return Invalid("no parameter is named ", Quote(keywords[i]), "; it has ", signature(),
                     function.empty() ? "" : AdviceForKeyword(function, parameters, keywords[i]));
    }
    if (given[index] != nullptr) return Invalid(Quote(keywords[i]), " is given twice");
    given[index] = &arguments[positional + i];
  }
  std::vector<Value> bound(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (given[i] == nullptr && i < required) {
      return Invalid("the argument ", Quote(FirstName(parameters[i])), " is missing; it has ",
                     signature(),
                     function == "where" && arguments.size() == 1
                         ? "; with only a condition, the result's size would depend on data"
                         : "");
    }
    bound[i] = given[i] != nullptr ? *given[i] : defaults[i - required];
  }
  return bound;
}

}  // namespace halfpipe::language
