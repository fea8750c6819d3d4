// The programs that the server offers by name.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/programs/named_program.h"

namespace halfpipe {

// Thread-safe. A call keeps the version that it found, whatever replaces it.
class Programs {
 public:
  using ByName = std::map<std::string, std::shared_ptr<const NamedProgram>>;

  // Replaces all of them at once.
  void Publish(ByName programs);
  // The NOT_FOUND error suggests the most similar name.
  absl::StatusOr<std::shared_ptr<const NamedProgram>> Find(const std::string& name) const;

 private:
  mutable Mutex mutex_;
  std::shared_ptr<const ByName> by_name_ ABSL_GUARDED_BY(mutex_);  // null until the first Publish()
};

}  // namespace halfpipe
