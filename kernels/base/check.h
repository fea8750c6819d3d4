// Checks of invariants, for builds with HALFPIPE_DEBUG_CHECKS: the debug, sanitizer and fuzzing
// presets. They have a switch of their own because some of those presets define NDEBUG.
//
// A check states what Halfpipe's own code guarantees. What a client sends is never checked this
// way: it gets an absl::Status.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace halfpipe {

#ifdef HALFPIPE_DEBUG_CHECKS
inline constexpr bool kDebugChecks = true;
#else
inline constexpr bool kDebugChecks = false;
#endif

[[noreturn, gnu::cold]] inline void CheckFailed(const char* file, int line, const char* what) {
  std::fprintf(stderr, "%s:%d: check failed: %s\n", file, line, what);
  std::abort();
}

}  // namespace halfpipe

// The condition is compiled in every build, but evaluated only with debug checks.
#define HP_DCHECK(...)                                         \
  (!::halfpipe::kDebugChecks || static_cast<bool>(__VA_ARGS__) \
       ? static_cast<void>(0)                                  \
       : ::halfpipe::CheckFailed(__FILE__, __LINE__, #__VA_ARGS__))

// Aborts in every build. It follows a switch that returns for every enumerator, and stands in for
// the cases that a caller has ruled out.
#define HP_UNREACHABLE() ::halfpipe::CheckFailed(__FILE__, __LINE__, "unreachable")
