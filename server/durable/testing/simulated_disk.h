// A disk that fails on demand, and knows what a power cut would leave of it.
//
// A program that links this gets its own open(), pwrite(), fsync() and so on. So it sees the very
// calls that the server's code and SQLite make, with no seam in either.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "absl/strings/string_view.h"
#include "server/durable/testing/image.h"

namespace halfpipe::durable {

// One at a time. Thread-safe.
class SimulatedDisk {
 public:
  struct Operation {
    absl::string_view verb;  // open, read, write, truncate, sync, unlink, rename or mkdir
    std::string path;        // within the root, which is itself "."
    int64_t bytes = 0;
  };
  // Besides an errno, or 0 to let the operation happen: it reports success, but does nothing.
  static constexpr int kSkip = -1;
  // It runs in the calling thread, with no lock held, and may block.
  using Hook = std::function<int(const Operation&)>;

  // A file system may write any unsynced change before the power fails, in any order.
  struct Luck {
    bool keeps_entries = false;
    bool keeps_contents = false;
  };

  // Watches all under `root`. What is there counts as synced.
  explicit SimulatedDisk(const std::filesystem::path& root);
  SimulatedDisk(const SimulatedDisk&) = delete;
  SimulatedDisk& operator=(const SimulatedDisk&) = delete;
  ~SimulatedDisk();

  void SetHook(Hook hook);
  // From now on the file system reports this size, with all under the root as used.
  void SetCapacity(int64_t bytes);
  // What would be left if the power failed now. With both kinds of luck, that is `kill -9`.
  Image AfterPowerCut(Luck luck) const;
};

}  // namespace halfpipe::durable
