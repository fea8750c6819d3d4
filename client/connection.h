// One channel to one server, and single attempts at calls on it. Only connection.cc sees gRPC.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/credentials.h"
#include "halfpipe/tensor.h"
#include "kernels/base/mutex.h"

namespace halfpipe {
namespace v1 {
class RunRequest;
class RunStreamResponse;
}  // namespace v1

// The largest reply that a Connection receives, which is also the most that protobuf can parse.
inline constexpr int kMaxReplyBytes = std::numeric_limits<int>::max();

// The deadline and metadata of one attempt: what is sent, and what comes back in the trailers.
struct Envelope {
  absl::Time deadline = absl::InfiniteFuture();
  std::string token;
  // If not empty, any other instance refuses the call.
  std::string required_instance;

  // Filled in from the reply, and empty if no server answered.
  std::string instance_id;
  std::string request_id;
  // Whether the last RPC was refused with nothing stored, and might succeed as a RunStream.
  bool try_stream = false;
};

struct StreamedCall {
  struct Upload {
    std::string name;
    Tensor tensor;
  };

  const v1::RunRequest& start;
  std::vector<Upload> uploads;
  int64_t chunk_bytes = 0;
  // Called after each chunk is written, with the size of its elements in bytes.
  std::function<void(int64_t)> on_sent;
  // An error cancels the call and becomes its result.
  std::function<absl::Status(v1::RunStreamResponse&)> on_reply;
};

// Thread-safe. Connects on first use, and again whenever it has to.
class Connection {
 public:
  // `authority`, if not empty, is the name that `address` was resolved from.
  Connection(std::string address, std::string authority, ChannelSecurity security);
  ~Connection();

  const std::string& address() const { return address_; }
  // Starts to connect if it is not connected.
  bool Connected() const;
  // Sleeps until `time`. If the channel is not connected, it returns as soon as it connects.
  void PauseUntil(absl::Time time) const;

  // For the request and response types of ComputeService's unary methods.
  template <typename Request, typename Response>
  absl::Status Call(Envelope& envelope, const Request& request, Response& response) const;
  // Writes and reads at the same time, on this thread.
  absl::Status Stream(Envelope& envelope, const StreamedCall& call) const;
  // UNAVAILABLE unless the server reports SERVING.
  absl::Status CheckHealth(Envelope& envelope, const std::string& service = "") const;

 private:
  struct Channel;

  // A channel's credentials are fixed, so one that is not connected is replaced once the TLS files
  // have changed. Calls that are running keep the old one.
  std::shared_ptr<Channel> CurrentChannel() const;

  const std::string address_;
  const std::string authority_;
  const ChannelSecurity security_;
  mutable Mutex mutex_;
  mutable std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
