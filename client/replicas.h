// The servers that a client may call, and the choice among them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/credentials.h"

namespace halfpipe {

struct Replica {
  Replica(const std::string& address, const std::string& authority, const ChannelSecurity& security)
      : connection(address, authority, security) {}

  Connection connection;
  std::atomic<int> calls_in_flight = 0;
  // When a call last found it away or draining.
  std::atomic<std::chrono::steady_clock::time_point> failed_at{};
  // Held while Weights are uploaded, so that many calls cause one upload.
  std::mutex upload_mutex;
  std::condition_variable upload_ended;
  bool uploading = false;
};

// Every IP address of some DNS names, which a thread looks up again every few seconds. Thread-safe.
class ReplicaSet {
 public:
  // Each name is "HOST:PORT" or "unix:PATH". At least one must resolve now.
  static absl::StatusOr<std::unique_ptr<ReplicaSet>> Create(std::vector<std::string> names,
                                                            const ChannelSecurity& security);
  ~ReplicaSet();

  // Of those that are connected and have not just failed, the one with the fewest calls in flight,
  // in turn among equals. Failing that, the one that failed longest ago.
  std::shared_ptr<Replica> Pick();
  // Whether some replica has not failed since `time`.
  bool AnyUntriedSince(std::chrono::steady_clock::time_point time);

 private:
  using Group = std::vector<std::shared_ptr<Replica>>;

  ReplicaSet(std::vector<std::string> names, ChannelSecurity security);
  // A name that does not resolve keeps its last addresses. Returns the first such error.
  absl::Status Refresh();
  void RefreshUntilStopped();

  const std::vector<std::string> names_;
  const ChannelSecurity security_;
  // One for each name. Only Refresh() uses it.
  std::vector<Group> groups_;

  std::mutex mutex_;
  Group replicas_;
  size_t turn_ = 0;
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread refresher_;
};

}  // namespace halfpipe
