#include "server/program_watcher.h"

#include <pthread.h>

#include <csignal>
#include <memory>
#include <thread>
#include <utility>

#include "absl/time/time.h"
#include "kernels/base/status_macros.h"
#include "server/programs/program_loader.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

// Polling sees every kind of change, on every file system. inotify misses those on a network's, and
// those behind a symbolic link.
constexpr absl::Duration kPollInterval = absl::Milliseconds(200);
// A program must be compiled again each time that one of its tensors grows. Pausing for this many
// times as long as that took keeps it to 2% of a core. Callers never wait for it.
constexpr double kPausePerRefresh = 50;

sigset_t ReloadSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  return signals;
}

void LogNotice(const ProgramLoader::Notice& notice) {
  Log(notice.is_warning ? LogLevel::kWarning : LogLevel::kInfo, notice.summary);
  if (!notice.detail.empty()) Log(LogLevel::kDebug, "message=" + notice.detail);
}

[[noreturn]] void Watch(const std::unique_ptr<ProgramLoader>& loader) {
  pthread_setname_np(pthread_self(), "hp-programs");
  const sigset_t signals = ReloadSignal();
  const timespec timeout = absl::ToTimespec(kPollInterval);
  for (double next_refresh = 0;;) {
    if (sigtimedwait(&signals, nullptr, &timeout) > 0) {
      Log(LogLevel::kInfo, "SIGHUP: rereading --programs");
      loader->Reload();
    } else {
      loader->Poll();
    }
    if (const double start = Now(); start >= next_refresh) {
      loader->Refresh();
      next_refresh = start + kPausePerRefresh * (Now() - start);
    }
  }
}

}  // namespace

void BlockReloadSignal() {
  const sigset_t signals = ReloadSignal();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

absl::Status WatchPrograms(const std::vector<std::string>& folders,
                           const std::vector<LoadSource>& sources, Host& host) {
  if (folders.empty()) return absl::OkStatus();
  ProgramLoader::Options options{.folders = folders, .on_notice = LogNotice};
  for (const LoadSource& source : sources) options.load_prefixes.insert(source.prefix);
  options.on_change = [&host](const ProgramLoader::Overview& overview) {
    host.metrics.programs().Update(overview.is_ready, overview.broken_files);
  };
  auto loader =
      std::make_unique<ProgramLoader>(host.engine.store(), host.programs, std::move(options));
  HP_RETURN_IF_ERROR(loader->Start());
  // Never joined, so that a read from a stalled disk cannot hold up the exit.
  std::thread(Watch, std::move(loader)).detach();
  return absl::OkStatus();
}

}  // namespace halfpipe
