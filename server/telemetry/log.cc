#include "server/telemetry/log.h"

#include <pthread.h>
#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/compiler/expand/compile.h"

namespace halfpipe {
namespace {

constexpr std::array<absl::string_view, 4> kNames = {"debug", "info", "warning", "error"};
constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                spdlog::level::err};

// Set by StopLog(). gRPC's threads may go on logging, and would keep the queue from emptying.
std::atomic<bool> stopped = false;

spdlog::level::level_enum ToSpdlog(LogLevel level) { return kLevels[static_cast<size_t>(level)]; }

// An overloaded server logs each call that it refuses. Waking the log's thread for every line would
// preempt a worker each time, so a steady stream of lines is written in batches.
class BatchingSink final : public spdlog::sinks::stderr_sink_mt {
 public:
  void log(const spdlog::details::log_msg& line) override {
    spdlog::sinks::stderr_sink_mt::log(line);
    const Duration gap = line.time - std::exchange(last_time_, line.time);
    excess_ = std::clamp(excess_ + kPause - gap, Duration::zero(), 2 * kBurst);
    if (excess_ > kBurst && spdlog::thread_pool()->queue_size() == 0) {
      std::this_thread::sleep_for(kPause);
    }
  }

 private:
  using Duration = spdlog::log_clock::duration;

  static constexpr Duration kPause = std::chrono::milliseconds(20);
  static constexpr Duration kBurst = 50 * kPause;

  // A leaky bucket that each line fills by one pause, so that a short burst is not delayed.
  Duration excess_{};
  spdlog::log_clock::time_point last_time_;
};

}  // namespace

bool AbslParseFlag(absl::string_view text, LogLevel* level, std::string* error) {
  const auto* const found = std::ranges::find(kNames, text);
  if (found == kNames.end()) {
    *error = "expected debug, info, warning or error";
    return false;
  }
  *level = static_cast<LogLevel>(found - kNames.begin());
  return true;
}

std::string AbslUnparseFlag(LogLevel level) {
  return std::string(kNames[static_cast<size_t>(level)]);
}

void StartLog(LogLevel least) {
  constexpr size_t kMostWaitingLines = 2048;
  spdlog::init_thread_pool(kMostWaitingLines, /*thread_count=*/1,
                           [] { pthread_setname_np(pthread_self(), "hp-log"); });
  spdlog::set_default_logger(spdlog::create_async_nb<BatchingSink>("halfpipe"));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc);
  spdlog::set_level(ToSpdlog(least));
}

bool StopLog() {
  stopped = true;
  // The flush request is queued behind all earlier lines, so an empty queue means that they are
  // written.
  spdlog::default_logger_raw()->flush();
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (spdlog::thread_pool()->queue_size() > 0) {
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

bool ShouldLog(LogLevel level) { return spdlog::should_log(ToSpdlog(level)); }

void Log(LogLevel level, absl::string_view text) {
  if (stopped) return;
  std::string line;
  for (const char byte : text) {
    if (absl::ascii_iscntrl(byte)) {
      line += absl::CEscape({&byte, 1});
    } else {
      line += byte;
    }
  }
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

void LogOutcome(LogLevel level, uint64_t request_id, absl::string_view what,
                const absl::Status& status) {
  const std::string position = PositionOf(status);
  Log(level, absl::StrCat("request=", request_id, " ", what,
                          " status=", absl::StatusCodeToString(status.code()),
                          position.empty() ? "" : " position=", position));
  if (status.ok() || !ShouldLog(LogLevel::kDebug)) return;
  Log(LogLevel::kDebug, absl::StrCat("request=", request_id, " message=", status.message()));
}

}  // namespace halfpipe
