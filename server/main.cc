// halfpipe-server: reads the flags and wires the parts together.
#include <malloc.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/config.h"
#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_devices.h"
#include "kernels/cuda/tuning_without.h"
#include "server/data_dir.h"
#include "server/engine/engine.h"
#include "server/memory/byte_size.h"
#include "server/memory/host_limits.h"
#include "server/program_watcher.h"
#include "server/rpc/server.h"
#include "server/store/load.h"
#include "server/telemetry/library_logs.h"
#include "server/telemetry/log.h"
#include "server/telemetry/metrics.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/lsan_interface.h>
#endif

namespace {

// All the values of a repeated flag. Abseil itself keeps only the last, so KeepValue() collects
// them.
template <absl::Flag<std::string>& kFlag>
std::vector<std::string>& ValuesOf() {
  static std::vector<std::string> values;
  return values;
}

template <absl::Flag<std::string>& kFlag>
void KeepValue() {
  const std::string value = absl::GetFlag(kFlag);
  std::vector<std::string>& values = ValuesOf<kFlag>();
  if (!value.empty() && std::ranges::find(values, value) == values.end()) values.push_back(value);
}

// In the user's cache folder, as the XDG Base Directory Specification finds it.
std::string DefaultKernelCache() {
  for (const auto& [variable, below] : {std::pair("XDG_CACHE_HOME", ""), {"HOME", "/.cache"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && folder[0] == '/') {
      return absl::StrCat(folder, below, "/halfpipe/kernels");
    }
  }
  return "";
}

}  // namespace

ABSL_FLAG(std::string, listen, "127.0.0.1:50051",
          "HOST:PORT or unix:PATH. Port 0 takes a free one.");
ABSL_FLAG(std::string, device, "auto",
          "auto places each call where it should finish first. cuda needs a GPU, and runs there "
          "every call that names no device. cpu uses no GPU.");
ABSL_FLAG(
    std::string, kernel_cache, DefaultKernelCache(),
    "A folder that keeps up to 256 MiB of compiled GPU kernels across restarts. Empty: none.");
ABSL_FLAG(std::string, gpu_off, "",
          "What GPUs must not use, with commas: specialized kernels by name or all, graphs, and "
          "the timing that picks each product's kernel.");
ABSL_FLAG(int, threads, halfpipe::DefaultThreads(halfpipe::ReadCgroupLimits()),
          "CPU compute threads. The default follows the affinity mask and the cgroup's quota.");
ABSL_FLAG(halfpipe::ByteSize, memory_limit,
          {halfpipe::DefaultMemoryLimit(halfpipe::ReadCgroupLimits())},
          "For resident tensors and calls in flight, as in 512MiB. The default is 75% of the "
          "cgroup's or the host's memory.");
ABSL_FLAG(std::string, data_dir, "",
          "A folder that keeps tensors with no ttl across restarts. Empty: none.");
ABSL_FLAG(std::string, backup, "",
          "Copies one moment of --data_dir, which a server may be using, to this new folder, and "
          "exits.");
ABSL_FLAG(std::string, restore, "", "Makes a new --data_dir from this backup, and exits.");
ABSL_FLAG(std::string, load, "",
          "PREFIX=PATH,...: .npy, .npz or .safetensors files or checkpoint folders to make "
          "resident, read-only, before the server is ready. May be repeated.")
    .OnUpdate(KeepValue<FLAGS_load>);
ABSL_FLAG(std::string, load_dtype, "",
          "f16, bf16 or f32: converts loaded floats. Empty: as stored.");
ABSL_FLAG(
    std::string, programs, "",
    "A folder of NAME.hp files, served by name and over the Open Inference Protocol, and reread "
    "when they change. May be repeated.")
    .OnUpdate(KeepValue<FLAGS_programs>);
ABSL_FLAG(std::string, metrics_listen, "", "HOST:PORT for Prometheus text at /metrics.");
ABSL_FLAG(std::string, tls_cert, "", "The server's certificate chain, in PEM form. Turns TLS on.");
ABSL_FLAG(std::string, tls_key, "", "Its private key, in PEM form.");
ABSL_FLAG(std::string, tls_client_ca, "", "Admits only clients with a certificate from these CAs.");
ABSL_FLAG(std::string, token_file, "",
          "Accepted bearer tokens, one a line. Only health checks need none.");
ABSL_FLAG(bool, allow_anonymous, false,
          "Serves beyond loopback without --token_file or --tls_client_ca, to anyone who can reach "
          "the port.");
ABSL_FLAG(halfpipe::ByteSize, max_message_size, {64 * halfpipe::kMiB}, "One message, either way.");
ABSL_FLAG(int, max_queue, halfpipe::Dispatcher::Options().max_queue,
          "Calls that may wait for one device. A connection may take half of what others leave.");
ABSL_FLAG(absl::Duration, max_run_time, absl::Minutes(10), "Ends a run, or a call that stalls.");
ABSL_FLAG(absl::Duration, drain_time, absl::Seconds(20), "What running calls get after SIGTERM.");
ABSL_FLAG(absl::Duration, keepalive_time, absl::Seconds(30),
          "A quiet connection is pinged this often, and dropped if its answer takes as long.");
ABSL_FLAG(halfpipe::LogLevel, log_level, halfpipe::LogLevel::kInfo,
          "debug logs every call, and info those that fail. Also warning or error.");

namespace halfpipe {
namespace {

using absl::GetFlag;

constexpr absl::Duration kTick = absl::Milliseconds(100);

absl::Status Require(bool condition, absl::string_view message) {
  return condition ? absl::OkStatus() : absl::InvalidArgumentError(message);
}

absl::Status CheckFlags() {
  const std::string device = GetFlag(FLAGS_device);
  const int64_t message_bytes = GetFlag(FLAGS_max_message_size).bytes;
  absl::Status status = Require(device == "auto" || device == "cpu" || device == "cuda",
                                "--device must be auto, cpu or cuda");
  status.Update(Require(GetFlag(FLAGS_threads) >= 1 && GetFlag(FLAGS_threads) <= 4096,
                        "--threads must be from 1 to 4096"));
  status.Update(Require(GetFlag(FLAGS_memory_limit).bytes >= kMiB,
                        "--memory_limit must be at least 1MiB; give it a unit, as in 8GiB"));
  status.Update(Require(message_bytes >= kKiB && message_bytes <= INT_MAX,
                        "--max_message_size must be at least 1KiB and below 2GiB"));
  status.Update(Require(GetFlag(FLAGS_max_queue) >= 1, "--max_queue must be at least 1"));
  status.Update(Require(GetFlag(FLAGS_max_run_time) > absl::ZeroDuration(),
                        "--max_run_time must be above zero"));
  status.Update(Require(GetFlag(FLAGS_drain_time) >= absl::ZeroDuration(),
                        "--drain_time must not be negative"));
  status.Update(Require(GetFlag(FLAGS_keepalive_time) >= absl::Seconds(1) &&
                            GetFlag(FLAGS_keepalive_time) <= absl::Hours(24),
                        "--keepalive_time must be from 1s to 24h"));
  const bool has_certificate = !GetFlag(FLAGS_tls_cert).empty();
  status.Update(Require(has_certificate == !GetFlag(FLAGS_tls_key).empty() &&
                            (has_certificate || GetFlag(FLAGS_tls_client_ca).empty()),
                        "TLS needs both --tls_cert and --tls_key"));
  return status;
}

absl::StatusOr<std::optional<DType>> LoadDType() {
  if (GetFlag(FLAGS_load_dtype).empty()) return std::optional<DType>();
  const absl::StatusOr<DType> dtype = ParseDType(GetFlag(FLAGS_load_dtype));
  HP_RETURN_IF_ERROR(
      Require(dtype.ok() && IsFloat(*dtype), "--load_dtype must be f16, bf16 or f32"));
  return std::optional(*dtype);
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices() {
  const absl::StatusOr<cuda::Tuning> tuning = cuda::TuningWithout(GetFlag(FLAGS_gpu_off));
  HP_RETURN_IF_ERROR(Require(tuning.ok(), absl::StrCat("--gpu_off: ", tuning.status().message())));
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(MakeCpuDevice(GetFlag(FLAGS_threads)));
  if (GetFlag(FLAGS_device) != "cpu") {
    CudaDevices found = FindCudaDevices(*devices.front(), GetFlag(FLAGS_kernel_cache), *tuning);
    for (const std::string& warning : found.warnings) Log(LogLevel::kWarning, warning);
    const std::string why = absl::StrJoin(found.problems, "; ");
    if (!found.devices.empty()) {
      if (!why.empty()) Log(LogLevel::kWarning, absl::StrCat("left out: ", why));
    } else if (GetFlag(FLAGS_device) == "cuda") {
      return absl::FailedPreconditionError(absl::StrCat("--device=cuda found no GPU: ", why));
    } else {
      Log(LogLevel::kInfo, absl::StrCat("serving from the CPU, as there is no GPU: ", why));
    }
    for (auto& device : found.devices) devices.push_back(std::move(device));
  }
  for (const auto& device : devices) {
    const auto& [name, model, parallelism] = device->description();
    Log(LogLevel::kInfo, absl::StrCat("device ", name, ": ", model, ", ", parallelism, " workers"));
  }
  return devices;
}

Engine::Options EngineOptions(const std::vector<LoadSource>& sources, Metrics& metrics) {
  Engine::Options options{
      .memory_limit = GetFlag(FLAGS_memory_limit).bytes,
      .dispatch = {.gpu_only = GetFlag(FLAGS_device) == "cuda",
                   .max_queue = GetFlag(FLAGS_max_queue),
                   .spinning = HasCpuToSpare(ReadCgroupLimits(), GetFlag(FLAGS_threads))
                                   ? Spinning::kFreely
                                   : Spinning::kBriefly},
      .on_fallback = [&](const Caller& caller, const std::string& device, const absl::Status& why) {
        metrics.CountFallback(device);
        LogOutcome(LogLevel::kWarning, caller.request_id,
                   absl::StrCat("failed on ", device, " and runs again on the CPU:"), why);
      }};
  options.on_device_lost = [](const absl::Status& why) { Log(LogLevel::kError, why.message()); };
  for (const LoadSource& source : sources) options.read_only_prefixes.push_back(source.prefix);
  return options;
}

std::string NewInstanceId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

absl::StatusOr<Server::Options> ServerOptions() {
  const std::string listen = GetFlag(FLAGS_listen);
  absl::StatusOr<std::vector<SocketAddress>> addresses = SocketAddress::Resolve(listen);
  if (!addresses.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot listen at --listen=", listen, ": ", addresses.status().message()));
  }
  return Server::Options{
      listen,
      *std::move(addresses),
      {GetFlag(FLAGS_tls_cert), GetFlag(FLAGS_tls_key), GetFlag(FLAGS_tls_client_ca)},
      GetFlag(FLAGS_token_file),
      GetFlag(FLAGS_max_run_time),
      GetFlag(FLAGS_keepalive_time)};
}

// Beyond loopback, callers must prove who they are.
absl::Status CheckAccess(const Server::Options& options) {
  if (std::ranges::all_of(options.addresses, &SocketAddress::is_local) || !options.tls.ca.empty()) {
    return absl::OkStatus();
  }
  if (options.token_file.empty()) {
    const std::string risk = absl::StrCat("anyone who can reach ", options.listen,
                                          " can read, replace and delete tensors");
    HP_RETURN_IF_ERROR(
        Require(GetFlag(FLAGS_allow_anonymous),
                absl::StrCat(risk,
                             ". Admit only known callers with --token_file or --tls_client_ca, or "
                             "accept that with --allow_anonymous")));
    Log(LogLevel::kWarning, risk);
  } else if (options.tls.certificate.empty()) {
    Log(LogLevel::kWarning, "tokens cross the network in the clear: set --tls_cert and --tls_key");
  }
  return absl::OkStatus();
}

absl::Status LoadFiles(const std::vector<LoadSource>& sources, std::optional<DType> dtype,
                       durable::DataDirectory* directory, Host& host) {
  Engine& engine = host.engine;
  for (const LoadSource& source : sources) {
    HP_ASSIGN_OR_RETURN(const LoadReport report,
                        Load(source, dtype, engine.budget(), engine.store()));
    for (const std::string& warning : report.warnings) Log(LogLevel::kWarning, warning);
    Log(LogLevel::kInfo, absl::StrCat("loaded ", source.path, " as ", source.prefix, ": ",
                                      report.tensors, " tensors, ", FormatBytes(report.bytes)));
  }
  HP_RETURN_IF_ERROR(ServeDataDir(directory, engine));
  return WatchPrograms(ValuesOf<FLAGS_programs>(), sources, host);
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

bool StopIsAsked(absl::Duration within) {
  const sigset_t signals = StopSignals();
  const timespec timeout = absl::ToTimespec(within);
  return sigtimedwait(&signals, nullptr, &timeout) > 0;
}

// Waits up to --drain_time for running calls. A second stop signal ends the wait.
void Drain(Host& host, Server& server) {
  const absl::Duration time = GetFlag(FLAGS_drain_time);
  host.phase = Phase::kDraining;
  Log(LogLevel::kInfo, absl::StrCat("draining: running calls get ", absl::FormatDuration(time)));
  server.StopAccepting();
  const double end = Now() + absl::ToDoubleSeconds(time);
  do {
    server.Tick();
  } while (server.has_work() && Now() < end && !StopIsAsked(kTick / 4));
}

absl::Status Serve() {
  HP_RETURN_IF_ERROR(CheckFlags());
  HP_ASSIGN_OR_RETURN(const auto sources,
                      ParseLoadSources(absl::StrJoin(ValuesOf<FLAGS_load>(), ",")));
  HP_ASSIGN_OR_RETURN(const std::optional<DType> load_dtype, LoadDType());
  HP_ASSIGN_OR_RETURN(const Server::Options options, ServerOptions());
  HP_RETURN_IF_ERROR(CheckAccess(options));
  HP_ASSIGN_OR_RETURN(auto devices, OpenDevices());

  // Static, and never destroyed because Exit() runs no destructors: gRPC may free a reply, and with
  // it a reservation in the engine's budget, after the server is gone.
  static Metrics metrics;
  static Engine engine(std::move(devices), EngineOptions(sources, metrics));
  HP_ASSIGN_OR_RETURN(const auto directory, LockDataDir(GetFlag(FLAGS_data_dir), metrics));
  const absl::Cleanup stop_persisting = [] { engine.StopPersisting(); };
  static Host host{engine,
                   metrics,
                   HALFPIPE_VERSION,
                   NewInstanceId(),
                   GetFlag(FLAGS_max_message_size).bytes,
                   directory != nullptr};
  std::shared_ptr<void> exposure;
  if (!GetFlag(FLAGS_metrics_listen).empty()) {
    HP_ASSIGN_OR_RETURN(exposure,
                        metrics.Expose(GetFlag(FLAGS_metrics_listen), engine, directory.get()));
  }
  HP_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(host, options));

  auto loading = std::async(std::launch::async,
                            [&] { return LoadFiles(sources, load_dtype, directory.get(), host); });
  while (loading.wait_for(absl::ToChronoMilliseconds(kTick)) != std::future_status::ready) {
    // Exit at once: no call has been accepted yet, and reading a file cannot be interrupted.
    if (StopIsAsked(absl::ZeroDuration())) std::_Exit(EXIT_SUCCESS);
    server->Tick();
  }
  HP_RETURN_IF_ERROR(loading.get());
  host.phase = Phase::kServing;
  Log(LogLevel::kInfo, absl::StrCat("halfpipe ", host.version, ", instance ", host.instance_id,
                                    ", with ", FormatBytes(engine.budget().limit_bytes()),
                                    " of memory, is listening on ", server->address()));
  do {
    server->Tick();
    engine.Tidy();
  } while (!StopIsAsked(kTick));

  Drain(host, *server);
  server.reset();
  engine.WaitUntilIdle();
  Log(LogLevel::kInfo, "stopped");
  return absl::OkStatus();
}

absl::Status Main() {
  const std::string backup = GetFlag(FLAGS_backup);
  const std::string restore = GetFlag(FLAGS_restore);
  if (backup.empty() && restore.empty()) return Serve();
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  return CopyDataDir(GetFlag(FLAGS_data_dir), backup, restore);
}

// Runs no destructor or exit handler, since gRPC's threads are still at work.
[[noreturn]] void Exit(const absl::Status& status) {
  // Printed directly, because the log would escape the newlines of an error that quotes a program.
  if (StopLog() && !status.ok()) absl::FPrintF(stderr, "halfpipe-server: %s\n", status.message());
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  __lsan_do_leak_check();
#endif
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace
}  // namespace halfpipe

int main(int argc, char** argv) {
  // Block the stop signals before any thread starts, so that only sigtimedwait() receives them.
  const sigset_t signals = halfpipe::StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // so that a write beyond the file-size limit just fails
  halfpipe::BlockReloadSignal();
  // By default glibc returns each message's buffers to the kernel, which halves a stream's speed.
  mallopt(M_MMAP_THRESHOLD, 8 * halfpipe::kMiB);
  mallopt(M_TRIM_THRESHOLD, 32 * halfpipe::kMiB);
  // Debian's Abseil has deadlock detection on, which records every lock that gRPC takes in one
  // global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  absl::SetProgramUsageMessage("serves tensor programs over gRPC.");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "main.cc");
  };
  usage.version_string = [] { return "halfpipe-server " HALFPIPE_VERSION "\n"; };
  absl::SetFlagsUsageConfig(usage);
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);

  // By default almost every thread gets an arena, and each keeps the most that it ever held.
  mallopt(M_ARENA_MAX, std::max(absl::GetFlag(FLAGS_threads), 2));

  halfpipe::StartLog(absl::GetFlag(FLAGS_log_level));
  halfpipe::AdoptLibraryLogs();
  const absl::Status status =
      arguments.size() == 1
          ? halfpipe::Main()
          : absl::InvalidArgumentError(absl::StrCat(arguments[1], " is not a flag; see --help"));
  halfpipe::Exit(status);
}
