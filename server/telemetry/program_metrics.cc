#include "server/telemetry/program_metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <utility>

#include "kernels/base/mutex.h"
#include "kernels/base/utf8.h"

namespace halfpipe {
namespace {

// A file's name may be any bytes, but one label that is not UTF-8 makes Prometheus refuse the whole
// scrape.
bool IsValidLabel(absl::string_view text) {
  while (const size_t length = Utf8CharacterLength(text)) text.remove_prefix(length);
  return text.empty();
}

}  // namespace

struct ProgramMetrics::State {
  struct Series {
    prometheus::Gauge& ready;
    prometheus::Histogram& seconds;
    std::map<absl::StatusCode, prometheus::Counter*> runs;
  };

  prometheus::Counter& RunsOf(const std::string& name, Series& series, absl::StatusCode code) {
    prometheus::Counter*& counter = series.runs[code];
    if (counter == nullptr) {
      counter = &runs.Add({{"program", name}, {"status", absl::StatusCodeToString(code)}});
    }
    return *counter;
  }

  prometheus::Registry& registry;
  const std::vector<double> buckets;
  prometheus::Family<prometheus::Counter>& runs = prometheus::BuildCounter()
                                                      .Name("halfpipe_program_runs_total")
                                                      .Help("Ended runs of a named program.")
                                                      .Register(registry);
  prometheus::Family<prometheus::Histogram>& seconds =
      prometheus::BuildHistogram()
          .Name("halfpipe_program_run_seconds")
          .Help("From the start of a named program's run to its end.")
          .Register(registry);
  prometheus::Family<prometheus::Gauge>& ready =
      prometheus::BuildGauge()
          .Name("halfpipe_program_ready")
          .Help("0 while a named program lacks tensors or does not match them.")
          .Register(registry);
  prometheus::Gauge& broken_files = prometheus::BuildGauge()
                                        .Name("halfpipe_broken_program_files")
                                        .Help("Files and folders of --programs that do not load.")
                                        .Register(registry)
                                        .Add({});
  // Held while a series is used, since Update() may free it.
  Mutex mutex;
  std::map<std::string, Series> by_name ABSL_GUARDED_BY(mutex);
};

ProgramMetrics::ProgramMetrics(prometheus::Registry& registry, std::vector<double> buckets)
    : state_(new State{registry, std::move(buckets)}) {}

ProgramMetrics::~ProgramMetrics() = default;

void ProgramMetrics::Update(const std::map<std::string, bool>& is_ready, int broken_files) {
  State& all = *state_;
  all.broken_files.Set(broken_files);
  const MutexLock lock(all.mutex);
  std::erase_if(all.by_name, [&](const auto& named) {
    const auto& [name, series] = named;
    if (is_ready.contains(name)) return false;
    all.ready.Remove(&series.ready);
    all.seconds.Remove(&series.seconds);
    for (const auto& [code, counter] : series.runs) all.runs.Remove(counter);
    return true;
  });
  for (const auto& [name, ready] : is_ready) {
    if (!IsValidLabel(name)) continue;
    const prometheus::Labels labels = {{"program", name}};
    const State::Series fresh{all.ready.Add(labels), all.seconds.Add(labels, all.buckets)};
    State::Series& series = all.by_name.emplace(name, fresh).first->second;
    series.ready.Set(ready ? 1 : 0);
    // Created at 0, or Prometheus's rate() would miss its first increment.
    all.RunsOf(name, series, absl::StatusCode::kOk);
  }
}

void ProgramMetrics::CountRun(const std::string& name, absl::StatusCode code, double seconds) {
  State& all = *state_;
  const MutexLock lock(all.mutex);
  const auto found = all.by_name.find(name);
  if (found == all.by_name.end()) return;
  all.RunsOf(name, found->second, code).Increment();
  found->second.seconds.Observe(seconds);
}

}  // namespace halfpipe
