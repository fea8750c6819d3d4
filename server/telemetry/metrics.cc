#include "server/telemetry/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <exception>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/mutex.h"
#include "kernels/tensor/memory.h"
#include "server/durable/data_directory.h"

namespace halfpipe {
namespace {

using prometheus::Registry;

auto& Counters(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& Gauges(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

auto& Histograms(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

// Reads the engine's own counts at each scrape.
class EngineState final : public prometheus::Collectable {
 public:
  EngineState(Engine& engine, const durable::DataDirectory* directory)
      : engine_(engine), directory_(directory) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Registry now;
    const auto gauge = [&](const char* name, const char* help, auto value,
                           const prometheus::Labels& labels = {}) {
      Gauges(now, name, help).Add(labels).Set(static_cast<double>(value));
    };
    const auto counter = [&](const char* name, const char* help, int64_t value) {
      Counters(now, name, help).Add({}).Increment(static_cast<double>(value));
    };
    for (const Dispatcher::DeviceQueue& queue : engine_.dispatcher().device_queues()) {
      const prometheus::Labels device = {{"device", queue.device.description().name}};
      const Device::Memory memory = engine_.MemoryOf(queue.device);
      gauge("halfpipe_device_up", "0 once the device is lost.", queue.device.health().ok(), device);
      gauge("halfpipe_queue_depth", "Calls that wait for or use the device's workers.",
            queue.pool.queue_depth(), device);
      gauge("halfpipe_memory_limit_bytes", "The device's memory limit.", memory.limit_bytes,
            device);
      gauge("halfpipe_memory_used_bytes", "Resident tensors and what calls have reserved.",
            memory.used_bytes, device);
    }
    gauge("halfpipe_memory_idle_bytes", "Freed host memory that is kept for reuse.",
          IdleMemoryBytes());
    gauge("halfpipe_active_runs", "Runs that have started and not ended.", engine_.active_calls());
    gauge("halfpipe_resident_tensors", "Names that hold a tensor.", engine_.store().size());
    gauge("halfpipe_data_directory_bytes", "The size of the data directory's files.",
          directory_ != nullptr ? directory_->bytes() : 0);
    counter("halfpipe_evictions_total", "Cached tensors that made room for something else.",
            engine_.store().evictions());
    counter("halfpipe_reruns_total", "Times that a run was repeated after another call's store.",
            engine_.reruns());
    const PlanCache::Stats plans = engine_.plans().stats();
    gauge("halfpipe_plan_cache_bytes", "Memory of the cached plans.", plans.bytes);
    counter("halfpipe_plan_cache_hits_total", "Programs whose plan was cached.", plans.hits);
    counter("halfpipe_plan_cache_resizes_total", "Plans made from a compile at other sizes.",
            plans.resized);
    counter("halfpipe_plan_cache_misses_total", "Programs that were compiled.", plans.misses);
    return now.Collect();
  }

 private:
  Engine& engine_;
  const durable::DataDirectory* const directory_;
};

// Remembers a series by a name and a status. Prometheus's own lookup builds, validates and hashes a
// map of labels each time. Thread-safe.
template <typename Series>
class SeriesCache {
 public:
  template <typename Add>
  Series& Get(absl::string_view name, absl::StatusCode code, Add add) {
    const MutexLock lock(mutex_);
    Series*& series = series_[code][name];
    if (series == nullptr) series = &add();
    return *series;
  }

 private:
  Mutex mutex_;
  absl::flat_hash_map<absl::StatusCode, absl::flat_hash_map<std::string, Series*>> series_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace

struct Metrics::Families {
  const prometheus::Histogram::BucketBoundaries buckets = {
      1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600};
  std::shared_ptr<Registry> registry = std::make_shared<Registry>();
  prometheus::Family<prometheus::Counter>& requests =
      Counters(*registry, "halfpipe_requests_total", "RPCs that have ended.");
  prometheus::Family<prometheus::Counter>& runs =
      Counters(*registry, "halfpipe_runs_total", "Runs of a program that have ended.");
  prometheus::Family<prometheus::Counter>& fallbacks =
      Counters(*registry, "halfpipe_fallbacks_total", "Runs that left this device for the CPU.");
  prometheus::Family<prometheus::Histogram>& run_seconds =
      Histograms(*registry, "halfpipe_run_seconds", "From a run's start to its end.");
  prometheus::Family<prometheus::Histogram>& queue_seconds =
      Histograms(*registry, "halfpipe_queue_wait_seconds", "How long a run waited for a worker.");
  prometheus::Histogram& sync_seconds =
      Histograms(*registry, "halfpipe_data_sync_seconds",
                 "How long the disk took for a commit, or to sync a file.")
          .Add({}, buckets);
  prometheus::Counter& received =
      Counters(*registry, "halfpipe_received_bytes_total", "Bytes of messages read.").Add({});
  prometheus::Counter& sent =
      Counters(*registry, "halfpipe_sent_bytes_total", "Bytes of messages written.").Add({});
  ProgramMetrics programs{*registry, buckets};

  SeriesCache<prometheus::Counter> request_series;
  SeriesCache<prometheus::Counter> run_series;
  SeriesCache<prometheus::Histogram> run_seconds_series;
  SeriesCache<prometheus::Histogram> queue_seconds_series;
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

absl::StatusOr<std::shared_ptr<void>> Metrics::Expose(const std::string& address, Engine& engine,
                                                      const durable::DataDirectory* directory) {
  struct Exposure {
    Exposure(const std::string& address, Engine& engine, const durable::DataDirectory* directory)
        : state(std::make_shared<EngineState>(engine, directory)), exposer(address) {}

    std::shared_ptr<EngineState> state;
    prometheus::Exposer exposer;
  };
  for (const Dispatcher::DeviceQueue& queue : engine.dispatcher().device_queues()) {
    // Create these series at 0, or Prometheus's rate() would miss their first increment.
    const std::string& device = queue.device.description().name;
    families_->runs.Add({{"device", device}, {"status", "OK"}});
    families_->fallbacks.Add({{"device", device}});
  }
  try {
    auto exposure = std::make_shared<Exposure>(address, engine, directory);
    exposure->exposer.RegisterCollectable(families_->registry);
    exposure->exposer.RegisterCollectable(exposure->state);
    return std::shared_ptr<void>(std::move(exposure));
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot listen at --metrics_listen=", address,
                                               ": it is in use, or is not this machine's"));
  }
}

void Metrics::CountRequest(const std::string& method, absl::StatusCode code) {
  Families& all = *families_;
  const auto add = [&]() -> auto& {
    return all.requests.Add({{"method", method}, {"status", absl::StatusCodeToString(code)}});
  };
  all.request_series.Get(method, code, add).Increment();
}

void Metrics::CountRun(absl::StatusCode code, const Call::Stats& stats, double seconds) {
  Families& all = *families_;
  const std::string device = stats.device.empty() ? "none" : stats.device;
  const auto observe = [&](auto& cache, auto& family, double value) {
    const auto add = [&]() -> auto& { return family.Add({{"device", device}}, all.buckets); };
    cache.Get(device, code, add).Observe(value);
  };
  observe(all.run_seconds_series, all.run_seconds, seconds);
  if (code == absl::StatusCode::kOk) {
    observe(all.queue_seconds_series, all.queue_seconds, stats.queue_seconds);
  }
  const auto add = [&]() -> auto& {
    return all.runs.Add({{"device", device}, {"status", absl::StatusCodeToString(code)}});
  };
  all.run_series.Get(device, code, add).Increment();
}

void Metrics::CountFallback(const std::string& device) {
  families_->fallbacks.Add({{"device", device}}).Increment();
}

void Metrics::CountSync(double seconds) { families_->sync_seconds.Observe(seconds); }

void Metrics::CountReceived(int64_t bytes) {
  families_->received.Increment(static_cast<double>(bytes));
}

void Metrics::CountSent(int64_t bytes) { families_->sent.Increment(static_cast<double>(bytes)); }

ProgramMetrics& Metrics::programs() { return families_->programs; }

}  // namespace halfpipe
