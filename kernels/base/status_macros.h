// Early returns for absl::Status, which Abseil does not ship.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define HP_RETURN_IF_ERROR(...)                                                    \
  do {                                                                             \
    if (absl::Status hp_status = (__VA_ARGS__); !hp_status.ok()) return hp_status; \
  } while (false)

#define HP_CONCAT_INNER(a, b) a##b
#define HP_CONCAT(a, b) HP_CONCAT_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define HP_ASSIGN_OR_RETURN_INNER(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define HP_ASSIGN_OR_RETURN(target, ...) \
  HP_ASSIGN_OR_RETURN_INNER(HP_CONCAT(hp_result_, __LINE__), target, __VA_ARGS__)
