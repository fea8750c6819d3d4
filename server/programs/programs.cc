#include "server/programs/programs.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/utf8.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "server/store/names.h"

namespace halfpipe {

void Programs::Publish(ByName programs) {
  // The old ones are freed after the lock is released.
  auto replacement = std::make_shared<const ByName>(std::move(programs));
  const MutexLock lock(mutex_);
  by_name_.swap(replacement);
}

absl::StatusOr<std::shared_ptr<const NamedProgram>> Programs::Find(const std::string& name) const {
  MutexLock lock(mutex_);
  const std::shared_ptr<const ByName> programs = by_name_;
  lock.Unlock();
  const auto not_found = [&](const auto&... why) {
    return absl::NotFoundError(absl::StrCat("no program is named ", Quoted(name), "; ", why...));
  };
  if (programs == nullptr) return not_found("the server was started without --programs");
  if (programs->empty()) return not_found("--programs holds none");
  if (const auto found = programs->find(name); found != programs->end()) return found->second;
  language::NearestName nearest;
  for (const auto& [other, program] : *programs) {
    if (!nearest.Consider(ClipUtf8(name, kMaxNameBytes), other)) break;
  }
  return not_found("the nearest is ", Quoted(nearest.best()));
}

}  // namespace halfpipe
