// What the server tells Prometheus. No label holds a caller's text.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/call.h"
#include "server/engine/engine.h"
#include "server/telemetry/program_metrics.h"

namespace halfpipe {

// Thread-safe.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  // Serves /metrics at HOST:PORT for as long as the result is kept, which `engine` and
  // `directory` must outlive. The directory may be null.
  absl::StatusOr<std::shared_ptr<void>> Expose(const std::string& address, Engine& engine,
                                               const durable::DataDirectory* directory);

  void CountRequest(const std::string& method, absl::StatusCode code);
  void CountRun(absl::StatusCode code, const Call::Stats& stats, double seconds);
  void CountFallback(const std::string& device);
  void CountSync(double seconds);
  void CountReceived(int64_t bytes);
  void CountSent(int64_t bytes);
  ProgramMetrics& programs();

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace halfpipe
