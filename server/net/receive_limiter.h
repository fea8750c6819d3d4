// Load shedding that keeps partly received messages within the free memory budget.
#pragma once

#include <grpcpp/resource_quota.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"
#include "server/memory/memory_budget.h"
#include "server/net/socket_address.h"

namespace halfpipe {

// gRPC reveals a message only once it is complete, and when its resource quota is full it resets
// calls of any client, innocent or not. So the limiter asks the kernel how many bytes each
// connection has received. Those that gRPC has not yet delivered are the connection's backlog. When
// the backlogs outgrow their allowance, the limiter aborts calls on the worst connection, before
// gRPC's quota fills. Thread-safe.
class ReceiveLimiter {
  struct Connection;

 public:
  // A call to which its client may still be sending.
  class Receiver {
   public:
    virtual ~Receiver() = default;

    // An admitted call is aborted only when its connection has no other kind left.
    virtual bool admitted() = 0;
    // Ends the call, so that gRPC frees its buffers. Does nothing if its whole request has arrived.
    virtual void Abort(absl::Status status) = 0;
  };
  // A receiver's registration with its connection. The limiter's mutex guards it.
  class Account {
    friend class ReceiveLimiter;
    std::shared_ptr<Connection> connection_;  // null once closed
    std::list<std::weak_ptr<Receiver>>::iterator place_;
    bool takes_tensors_ = false;
  };

  explicit ReceiveLimiter(MemoryBudget& budget);
  ~ReceiveLimiter();

  // gRPC's memory quota, which the limiter keeps resizing. Give it to the ServerBuilder.
  const grpc::ResourceQuota& quota() const { return quota_; }

  // Call it before gRPC first reads from `socket`.
  void AddConnection(int socket, const SocketAddress& peer);
  // Registers a new call. `peer` is as ServerContext::peer() gives it. Cached tensors are evicted
  // to make room only for a connection with a receiver that `takes_tensors`.
  void Open(Account& account, absl::string_view peer, int64_t header_bytes, bool takes_tensors,
            std::weak_ptr<Receiver> receiver);
  // Takes a complete message out of the backlog. Keep the result for as long as the message's
  // buffers, which count against gRPC's quota.
  std::shared_ptr<const void> Deliver(Account& account, int64_t bytes);
  // Unregisters a call. Unless it `is_complete`, gRPC may be discarding a partial message of it.
  void Close(Account& account, bool is_complete);

 private:
  void Run();
  // Sleeps for `period` seconds, or longer while no connection is watched. Returns false if the
  // limiter is being destroyed.
  bool WaitForNextMeasurement(double period);
  // Brings the backlogs up to date, and returns their sum.
  int64_t Measure();
  // Sheds calls, or reclaims memory, until the backlog fits. Returns what is left of it.
  int64_t Relieve(int64_t backlog);
  // Ends calls of the connection that is most to blame. Returns about how much that frees.
  // With `spare_uploads`, it passes over connections that may be sending tensors.
  int64_t Shed(bool spare_uploads);
  // Resizes gRPC's quota. Returns the seconds in which the fastest sender could use up the
  // allowance for backlogs.
  double FitQuota(int64_t backlog);

  MemoryBudget& budget_;
  grpc::ResourceQuota quota_;
  // The bytes of delivered messages that are still in gRPC's buffers. Shared, because those may
  // outlive the limiter.
  const std::shared_ptr<std::atomic<int64_t>> held_bytes_;

  // Also guards the fields of every Connection and Account, whose annotations could not name it.
  Mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Connection>> by_peer_ ABSL_GUARDED_BY(mutex_);
  // gRPC does not report closing a socket, so an entry stays until its descriptor is reused.
  std::unordered_map<int, std::shared_ptr<Connection>> by_socket_ ABSL_GUARDED_BY(mutex_);
  // The connections that have had a receiver since the last measurement.
  std::vector<std::shared_ptr<Connection>> watched_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar wake_;
  std::thread thread_;
};

}  // namespace halfpipe
