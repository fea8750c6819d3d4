// Decides where each attempt at a call goes, and whether there is another.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/connection.h"
#include "client/credentials.h"
#include "client/replicas.h"
#include "halfpipe/client_options.h"

namespace halfpipe {

// What a call does, which decides whether it may be repeated and sent to any replica.
enum class Effect : uint8_t {
  kInspects,  // concerns no resident tensor, so any instance may answer
  kReads,     // stores nothing
  kUploads,   // stores the same thing each time
  kChanges,   // anything else
};

// One try at a call.
struct Attempt {
  Replica& replica;
  Envelope envelope;
  // Set by the call once it has done something that must not happen twice.
  bool is_last = false;
};

// Thread-safe.
class Router {
 public:
  // Neither makes a call.
  static absl::StatusOr<std::shared_ptr<Router>> ToServer(const std::string& address,
                                                          const ClientOptions& options);
  static absl::StatusOr<std::shared_ptr<Router>> ToReplicas(std::vector<std::string> addresses,
                                                            const ClientOptions& options);

  // The most elements, in bytes, for one request to carry.
  int64_t chunk_bytes() const { return chunk_bytes_; }
  // Takes note of a server's limit. Zero: it has not said.
  void FitChunksTo(int64_t max_message_bytes);

  absl::Status Call(Effect effect, absl::Time deadline,
                    absl::FunctionRef<absl::Status(Attempt&)> call);

 private:
  explicit Router(const ClientOptions& options)
      : options_(options), tokens_(options), chunk_bytes_(options.chunk_bytes) {}
  static absl::StatusOr<std::shared_ptr<Router>> Create(const ClientOptions& options);

  std::string Instance();
  // Takes note of who answered, and turns a refusal by a new instance into a clear error.
  absl::Status Review(const Attempt& attempt, absl::Status status);

  const ClientOptions options_;
  ChannelSecurity security_;
  TokenSource tokens_;
  std::atomic<int64_t> chunk_bytes_;
  // One of these two is set.
  std::shared_ptr<Replica> server_;
  std::unique_ptr<ReplicaSet> replicas_;

  std::mutex mutex_;
  // The instance that `server_` is held to. Empty until it first answers.
  std::string instance_;
  bool restarted_ = false;
};

}  // namespace halfpipe
