// The metrics of each named program.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace prometheus {
class Registry;
}

namespace halfpipe {

// Only the names given to Update() become labels, so callers cannot add series. Thread-safe.
class ProgramMetrics {
 public:
  // `registry` must outlive it. `buckets` are the latency histogram's, in seconds.
  ProgramMetrics(prometheus::Registry& registry, std::vector<double> buckets);
  ~ProgramMetrics();

  // Sets which programs there are, and whether each is ready. The series of any other go away.
  void Update(const std::map<std::string, bool>& is_ready, int broken_files);
  // Does nothing if there is no such program.
  void CountRun(const std::string& name, absl::StatusCode code, double seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfpipe
