// Keeps messages that have only partly arrived within what the memory budget has left.
#pragma once

#include <grpcpp/resource_quota.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "server/memory/memory_budget.h"
#include "server/net/socket_address.h"

namespace halfpipe {

// gRPC shows nothing of a message until it is whole, and when its own quota is full it resets calls
// of any client. But the kernel counts what each connection has received. What has not been
// delivered of that is the connection's backlog. When the backlogs outgrow their allowance, calls
// of the largest are ended, before gRPC's quota fills. Thread-safe.
class ReceiveLimiter {
  struct Connection;

 public:
  // A call to which its client may still be sending.
  class Receiver {
   public:
    virtual ~Receiver() = default;

    // Such a call is the last of its connection to be ended.
    virtual bool admitted() = 0;
    // Ends it, so that gRPC drops what it holds for it, unless its whole request has arrived.
    virtual void Abort(absl::Status status) = 0;
  };
  // A receiver's place among those of its connection. The limiter's mutex guards it.
  class Account {
    friend class ReceiveLimiter;
    std::shared_ptr<Connection> connection_;  // null once closed
    std::list<std::weak_ptr<Receiver>>::iterator place_;
    bool takes_tensors_ = false;
  };

  explicit ReceiveLimiter(MemoryBudget& budget);
  ~ReceiveLimiter();

  // For the server's builder.
  const grpc::ResourceQuota& quota() const { return quota_; }

  // Before gRPC reads from `socket`.
  void AddConnection(int socket, const SocketAddress& peer);
  // `peer` is in gRPC's form. Only for a receiver that `takes_tensors` are cached tensors evicted.
  void Open(Account& account, absl::string_view peer, int64_t header_bytes, bool takes_tensors,
            std::weak_ptr<Receiver> receiver);
  // A whole message has left the backlog. Keep the result for as long as its buffers.
  std::shared_ptr<const void> Deliver(Account& account, int64_t bytes);
  // Unless it `is_complete`, its client may have been in the middle of a message.
  void Close(Account& account, bool is_complete);

 private:
  void Run();
  // Brings the backlogs up to date, and returns their sum.
  int64_t Measure();
  // Sheds calls, or reclaims memory, until the backlog fits. Returns what is left of it.
  int64_t Relieve(int64_t backlog);
  // Ends calls of the connection that is most to blame. Returns about how much that frees.
  // With `spare_uploads`, it passes over connections that may be sending tensors.
  int64_t Shed(bool spare_uploads);
  // Returns how long a sender would need to fill it.
  double FitQuota(int64_t backlog);

  MemoryBudget& budget_;
  grpc::ResourceQuota quota_;
  // Of the delivered messages that are still in gRPC's buffers, which may outlive the limiter.
  const std::shared_ptr<std::atomic<int64_t>> held_bytes_;

  std::mutex mutex_;  // guards all below, and every Connection and Account
  std::unordered_map<std::string, std::shared_ptr<Connection>> by_peer_;
  // gRPC does not tell when it closes a socket, so an entry stays until the number is used again.
  std::unordered_map<int, std::shared_ptr<Connection>> by_socket_;
  std::vector<std::shared_ptr<Connection>> watched_;  // those that have had a receiver lately
  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace halfpipe
