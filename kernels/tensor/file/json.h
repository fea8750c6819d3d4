// JSON as a stream of values. No tree is built, so a hostile header costs little memory.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

struct JsonValue {
  // A count is a whole number from 0 to 2^63 - 1.
  enum class Kind : uint8_t { kObject, kArray, kString, kCount, kOther };

  // The keys that lead here from the root, with an empty one for each array.
  std::span<const std::string> path;
  Kind kind;
  absl::string_view text;
  int64_t count;
};

// Visits each value in order, a container before its contents. Stops at the first error.
absl::Status WalkJson(absl::string_view json,
                      absl::FunctionRef<absl::Status(const JsonValue&)> visit);

// Refuses text that is not UTF-8.
absl::StatusOr<std::string> JsonString(absl::string_view text);

}  // namespace halfpipe
