// Compiles and loads kernels on background threads, so that a compile never blocks a worker.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "kernels/base/mutex.h"

namespace halfpipe::cuda {

// Thread-safe. Its destructor waits for the loads that have begun.
class KernelLoader {
 public:
  // Shared by all callers that want the same source. The load is skipped if they all release the
  // request before it begins.
  struct Request {
    std::promise<absl::Status> promise;
    const std::shared_future<absl::Status> done = promise.get_future().share();
  };

  KernelLoader(int threads, std::function<absl::Status(const std::string&)> load);
  KernelLoader(const KernelLoader&) = delete;
  KernelLoader& operator=(const KernelLoader&) = delete;
  ~KernelLoader();

  std::shared_ptr<const Request> Start(const std::string& source);

 private:
  using Requests = std::map<std::string, std::weak_ptr<Request>>;

  void Work();

  const std::function<absl::Status(const std::string&)> load_;
  Mutex mutex_;
  CondVar changed_;
  Requests unfinished_ ABSL_GUARDED_BY(mutex_);
  std::deque<Requests::iterator> waiting_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace halfpipe::cuda
