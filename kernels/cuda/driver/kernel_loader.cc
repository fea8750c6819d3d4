#include "kernels/cuda/driver/kernel_loader.h"

#include <utility>

namespace halfpipe::cuda {

KernelLoader::KernelLoader(int threads, std::function<absl::Status(const std::string&)> load)
    : load_(std::move(load)) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

KernelLoader::~KernelLoader() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

std::shared_ptr<const KernelLoader::Request> KernelLoader::Start(const std::string& source) {
  const MutexLock lock(mutex_);
  const auto [entry, is_new] = unfinished_.try_emplace(source);
  std::shared_ptr<Request> request = entry->second.lock();
  if (request == nullptr) entry->second = request = std::make_shared<Request>();
  if (is_new) {
    waiting_.push_back(entry);
    changed_.NotifyOne();
  }
  return request;
}

void KernelLoader::Work() {
  MutexLock lock(mutex_);
  while (true) {
    while (!stopping_ && waiting_.empty()) changed_.Wait(mutex_);
    if (stopping_) return;
    const auto entry = waiting_.front();
    waiting_.pop_front();
    if (const std::shared_ptr<Request> request = entry->second.lock()) {
      lock.Unlock();
      const absl::Status status = load_(entry->first);
      lock.Lock();
      request->promise.set_value(status);
    }
    unfinished_.erase(entry);
  }
}

}  // namespace halfpipe::cuda
