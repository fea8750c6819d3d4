#include "server/telemetry/library_logs.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>

#include <cstdio>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/telemetry/log.h"

// Current releases of both log through Abseil.
#if GOOGLE_PROTOBUF_VERSION >= 4022000
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#else
#include <google/protobuf/stubs/logging.h>
#endif

namespace halfpipe {

#if GOOGLE_PROTOBUF_VERSION >= 4022000
void AdoptLibraryLogs() {
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      Log(LogLevel::kWarning, entry.text_message());
    }
  };
  static auto* const sink = new Sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(sink);
}
#else
namespace {

// A fatal message is also written directly, because the process aborts before the asynchronous log
// would write it.
void Forward(const std::string& text, bool is_fatal) {
  if (is_fatal) std::fprintf(stderr, "%s\n", text.c_str());
  Log(LogLevel::kWarning, text);
}

}  // namespace

void AdoptLibraryLogs() {
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& text) {
        Forward(absl::StrCat("protobuf: ", text), level == google::protobuf::LOGLEVEL_FATAL);
      });
  // These releases of gRPC have no fatal severity, so only the text shows that an abort follows.
  gpr_set_log_function([](gpr_log_func_args* line) {
    Forward(absl::StrCat("gRPC: ", line->message),
            absl::StartsWithIgnoreCase(line->message, "assertion failed"));
  });
}
#endif

}  // namespace halfpipe
