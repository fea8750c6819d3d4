// The threads that poll the server's connections and handle the events of its calls.
#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>
#include <pthread.h>

#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/base/mutex.h"
#include "server/net/call_stream.h"

namespace halfpipe {

// The thread that reads a call from its socket also handles all its events. gRPC's callback API
// would instead wake two more threads for each call, which costs more than a small call's work.
class CallQueue final : private CallStream::Acceptor {
 public:
  // `accept` is as CallStream::Acceptor::Accept().
  CallQueue(grpc::ServerBuilder& builder, std::function<void(CallStream&)> accept)
      : accept_(std::move(accept)), queue_(builder.AddCompletionQueue()) {
    builder.RegisterAsyncGenericService(&service_);
#ifdef GRPC_ARG_SERVER_MAX_PENDING_REQUESTS
    // Newer versions of gRPC cancel part of a burst of calls that outruns the waiting streams.
    // Admission control refuses calls with a better status.
    for (const char* limit :
         {GRPC_ARG_SERVER_MAX_PENDING_REQUESTS, GRPC_ARG_SERVER_MAX_PENDING_REQUESTS_HARD_LIMIT}) {
      builder.AddChannelArgument(limit, std::numeric_limits<int>::max());
    }
#endif
  }

  // Shut the server down first. It waits until every call is done.
  ~CallQueue() {
    OnDeleted();
    threads_.clear();
  }

  // Once the server has started.
  void Start(int threads) {
    constexpr int kWaitingStreamsPerThread = 4;
    for (int i = 0; i < threads * kWaitingStreamsPerThread; ++i) AwaitCall();
    threads_.resize(threads);
    for (std::jthread& thread : threads_) thread = std::jthread(&CallQueue::Run, this);
  }

  // Call it before the server's Shutdown(). A stream that began to wait during that could be missed
  // by it, and wait for ever.
  void StopAwaitingCalls() {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }

 private:
  void Run() {
    pthread_setname_np(pthread_self(), "hp-rpc");
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) CallStream::Dispatch(tag, ok);
  }

  void AwaitCall() {
    const MutexLock lock(mutex_);
    if (is_stopping_) return;
    ++users_;
    CallStream::Await(service_, *queue_, *this);
  }

  void Accept(CallStream& stream) override {
    AwaitCall();
    accept_(stream);
  }

  void OnDeleted() override {
    if (--users_ == 0) queue_->Shutdown();
  }

  const std::function<void(CallStream&)> accept_;
  grpc::AsyncGenericService service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  // The streams, and this object until its destructor. No operation may start after the queue's
  // Shutdown(), so the last user calls that.
  std::atomic<int> users_ = 1;
  Mutex mutex_;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace halfpipe
