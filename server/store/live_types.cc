#include "server/store/live_types.h"

#include <algorithm>

namespace halfpipe {

template <typename Answer, typename Ask>
Answer LiveTypes::Remembered(std::map<std::string, Answer>& answers, absl::string_view name,
                             Ask ask) const {
  const auto [found, added] = answers.try_emplace(std::string(name));
  if (added) {
    found->second = std::invoke(ask, store_.snapshot(), name);
    bytes_ += kBytes<decltype(*found)> + std::ssize(name) + 3 * kAllocationOverhead;
  }
  return found->second;
}

std::optional<TensorType> LiveTypes::Find(absl::string_view name) const {
  return Remembered(types_, name, &Snapshot::Find);
}

bool LiveTypes::HasPrefix(absl::string_view prefix) const {
  return Remembered(prefixes_, prefix, &Snapshot::HasPrefix);
}

void LiveTypes::ForEachName(absl::string_view prefix,
                            const std::function<bool(absl::string_view)>& visit) const {
  store_.snapshot().ForEachName(prefix, visit);
}

bool LiveTypes::AgreeWith(const Snapshot& snapshot) const {
  return std::ranges::all_of(
             types_,
             [&](const auto& asked) { return snapshot.Find(asked.first) == asked.second; }) &&
         std::ranges::all_of(prefixes_, [&](const auto& asked) {
           return snapshot.HasPrefix(asked.first) == asked.second;
         });
}

bool LiveTypes::FoundAny(const std::function<bool(absl::string_view)>& test) const {
  return std::ranges::any_of(types_,
                             [&](const auto& asked) { return asked.second && test(asked.first); });
}

}  // namespace halfpipe
