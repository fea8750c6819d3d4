// Load balancing and retries: which server each attempt at a call goes to, and whether to try
// again.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/connection.h"
#include "client/credentials.h"
#include "client/replicas.h"
#include "halfpipe/client_options.h"
#include "kernels/base/mutex.h"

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
  // Forbids a retry. The call sets it once it has done something that must not happen twice, such
  // as passing a chunk to the callback.
  bool is_last = false;
};

// Thread-safe.
class Router {
 public:
  // Neither contacts a server.
  static absl::StatusOr<std::shared_ptr<Router>> ToServer(const std::string& address,
                                                          const ClientOptions& options);
  static absl::StatusOr<std::shared_ptr<Router>> ToReplicas(std::vector<std::string> addresses,
                                                            const ClientOptions& options);

  // The most bytes of tensor elements that one request may carry.
  int64_t chunk_bytes() const { return chunk_bytes_; }
  // Lowers chunk_bytes() to fit a server's message limit. Zero means that the server reported none.
  void FitChunksTo(int64_t max_message_bytes);

  absl::Status Call(Effect effect, absl::Time deadline,
                    absl::FunctionRef<absl::Status(Attempt&)> call);

 private:
  explicit Router(const ClientOptions& options)
      : options_(options), tokens_(options), chunk_bytes_(options.chunk_bytes) {}
  static absl::StatusOr<std::shared_ptr<Router>> Create(const ClientOptions& options);

  std::string Instance();
  // Records which instance answered, and turns the refusal by a restarted server into a clear
  // error.
  absl::Status Review(const Attempt& attempt, absl::Status status);

  const ClientOptions options_;
  ChannelSecurity security_;
  TokenSource tokens_;
  std::atomic<int64_t> chunk_bytes_;
  // One of these two is set.
  std::shared_ptr<Replica> server_;
  std::unique_ptr<ReplicaSet> replicas_;

  Mutex mutex_;
  // The server instance that calls to `server_` are pinned to. Empty until it first answers.
  std::string instance_ ABSL_GUARDED_BY(mutex_);
  bool restarted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace halfpipe
