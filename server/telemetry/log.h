// The server's log, on standard error. Thread-safe.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
bool AbslParseFlag(absl::string_view text, LogLevel* level, std::string* error);
std::string AbslUnparseFlag(LogLevel level);

// Lines are written by a thread of their own, and the oldest are dropped if it falls far behind,
// so a stalled reader of the log stalls no call.
void StartLog(LogLevel least);
// Writes what is left. Returns false if its reader has stalled, so that any write would block.
bool StopLog();

bool ShouldLog(LogLevel level);
// One line: control characters in `text` are escaped.
void Log(LogLevel level, absl::string_view text);
// Logs how a call or a part of one ended. The message of `status` may quote the caller's program,
// so `level` gets only its code and position, and the message follows at kDebug.
void LogOutcome(LogLevel level, uint64_t request_id, absl::string_view what,
                const absl::Status& status);

}  // namespace halfpipe
