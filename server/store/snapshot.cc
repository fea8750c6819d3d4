#include "server/store/snapshot.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/tensor/content_name.h"
#include "server/store/names.h"

namespace halfpipe {

absl::Status MissingTensorError(absl::string_view name, absl::string_view nearest) {
  std::string message = absl::StrCat("no resident tensor is named ", Quoted(name));
  if (!nearest.empty()) absl::StrAppend(&message, "; the nearest is ", Quoted(nearest));
  return absl::NotFoundError(message);
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> Snapshot::Require(
    absl::string_view name) const {
  if (std::shared_ptr<const ResidentTensor> resident = Lookup(name)) return resident;
  language::NearestName nearest;
  // One digest is never a misspelling of another.
  if (!absl::StartsWith(name, kContentNamePrefix)) {
    ForEachName("", [&](absl::string_view other) { return nearest.Consider(name, other); });
  }
  return MissingTensorError(name, nearest.best());
}

void Snapshot::List(absl::string_view prefix, absl::string_view after,
                    const std::function<bool(const ResidentTensor&)>& visit) const {
  tree_.VisitFrom(std::max(prefix, after), [&](const ResidentTensor& resident) {
    return resident.name() == after ||
           (absl::StartsWith(resident.name(), prefix) && visit(resident));
  });
}

std::vector<absl::string_view> Snapshot::NamesAtOrUnder(absl::string_view prefix) const {
  std::vector<absl::string_view> names;
  if (prefix.empty()) return names;
  if (const auto resident = Lookup(prefix)) names.push_back(resident->name());
  ForEachName(absl::StrCat(prefix, "."), [&](absl::string_view name) {
    names.push_back(name);
    return true;
  });
  return names;
}

std::optional<TensorType> Snapshot::Find(absl::string_view name) const {
  const std::shared_ptr<const ResidentTensor> resident = Lookup(name);
  if (resident == nullptr) return std::nullopt;
  return resident->type();
}

bool Snapshot::HasPrefix(absl::string_view prefix) const {
  bool found = false;
  List(prefix, "", [&](const ResidentTensor&) { return !(found = true); });
  return found;
}

void Snapshot::ForEachName(absl::string_view prefix,
                           const std::function<bool(absl::string_view)>& visit) const {
  List(prefix, "", [&](const ResidentTensor& resident) { return visit(resident.name()); });
}

}  // namespace halfpipe
