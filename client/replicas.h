// The servers that a client may call, and the choice among them.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/connection.h"
#include "client/credentials.h"
#include "kernels/base/mutex.h"

namespace halfpipe {

// Lets one call at a time upload Weights to a replica, so that calls that lack the same ones cause
// only one upload. Thread-safe.
class UploadGate {
 public:
  // Waits for the upload in progress, if any. Returns false if `deadline` comes first; otherwise
  // the caller must call Leave().
  bool Enter(absl::Time deadline);
  void Leave();

 private:
  Mutex mutex_;
  bool uploading_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar upload_ended_;
};

struct Replica {
  Replica(const std::string& address, const std::string& authority, const ChannelSecurity& security)
      : connection(address, authority, security) {}

  Connection connection;
  std::atomic<int> calls_in_flight = 0;
  // When a call last found it unreachable or draining.
  std::atomic<std::chrono::steady_clock::time_point> failed_at{};
  UploadGate upload_gate;
};

// Every IP address of some DNS names, which a thread looks up again every few seconds. Thread-safe.
class ReplicaSet {
 public:
  // Each name is "HOST:PORT" or "unix:PATH". At least one must resolve now.
  static absl::StatusOr<std::unique_ptr<ReplicaSet>> Create(std::vector<std::string> names,
                                                            const ChannelSecurity& security);
  ~ReplicaSet();

  // Of the replicas that are connected and have not just failed, picks the one with the fewest
  // calls in flight, round-robin among equals. If there is none, picks the one that failed longest
  // ago.
  std::shared_ptr<Replica> Pick();
  // Whether some replica has not failed since `time`.
  bool AnyUntriedSince(std::chrono::steady_clock::time_point time);

 private:
  using Group = std::vector<std::shared_ptr<Replica>>;

  ReplicaSet(std::vector<std::string> names, ChannelSecurity security);
  // A name that does not resolve keeps its last addresses. Returns the first such error.
  absl::Status Refresh();
  void RefreshUntilStopped();
  // Returns false if the set is being destroyed.
  bool WaitForNextRefresh();

  const std::vector<std::string> names_;
  const ChannelSecurity security_;
  // One for each name. Only Refresh() uses it.
  std::vector<Group> groups_;

  Mutex mutex_;
  Group replicas_ ABSL_GUARDED_BY(mutex_);
  size_t turn_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar stop_;
  std::thread refresher_;
};

}  // namespace halfpipe
