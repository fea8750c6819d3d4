#include "kernels/cuda/testing/fake_state.h"

#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace halfpipe::cuda::fake {
namespace {

thread_local std::vector<FakeGpu*> context_stack;

struct LockedState {
  Mutex mutex;
  State state ABSL_GUARDED_BY(mutex);
};

LockedState& Locked() {
  static auto* const locked = new LockedState;
  return *locked;
}

}  // namespace

Mutex& SharedMutex() { return Locked().mutex; }

// The analysis cannot see that an Entry holds the lock.
State& Shared() ABSL_NO_THREAD_SAFETY_ANALYSIS { return Locked().state; }

CUresult Reject(absl::string_view misuse) {
  ADD_FAILURE() << "CUDA was given " << misuse;
  return CUDA_ERROR_INVALID_VALUE;
}

void Crash(FakeGpu& gpu, absl::string_view misuse) {
  Reject(misuse);
  gpu.poison = CUDA_ERROR_ILLEGAL_ADDRESS;
}

bool FakeGpu::Holds(CUdeviceptr address, int64_t bytes) const {
  auto found = memory.upper_bound(address);
  if (found == memory.begin()) return false;
  --found;
  return found->second.usable && address + bytes <= found->first + found->second.bytes;
}

void FakeGpu::CountUser(std::span<const CUdeviceptr> words) const {
  if (!Shared().faults.skips_kernels) return;
  std::set<CUdeviceptr> used;
  for (const CUdeviceptr word : words) {
    if (const auto after = memory.upper_bound(word); after != memory.begin()) {
      const auto& [address, allocation] = *std::prev(after);
      if (std::cmp_less(word - address, allocation.bytes)) used.insert(address);
    }
  }
  for (const CUdeviceptr address : used) ++Shared().counts.users[address];
}

bool FakeGpu::Owns(const void* handle) const {
  if (!handles.contains(handle)) Reject("a handle that is dead, or of another context");
  return handles.contains(handle);
}

CUresult FakeGpu::Destroy(const void* handle) {
  if (!Owns(handle)) return CUDA_ERROR_INVALID_HANDLE;
  handles.extract(handle).mapped()();
  return CUDA_SUCCESS;
}

void PushContext(FakeGpu* gpu) { context_stack.push_back(gpu); }

FakeGpu* PopContext() {
  if (context_stack.empty()) return nullptr;
  FakeGpu* gpu = context_stack.back();
  context_stack.pop_back();
  return gpu;
}

Entry::Entry(Kind kind) : lock_(SharedMutex()) {
  if (context_stack.empty() || context_stack.back()->retains == 0) {
    error_ = Reject("a call with no current context");
    return;
  }
  gpu_ = context_stack.back();
  error_ = gpu_->poison;
  if (kind == kReleasing || error_ != CUDA_SUCCESS) return;
  ++Shared().counts.fallible_calls;
  Faults& faults = Shared().faults;
  if (faults.calls_until_error < 0 || faults.calls_until_error-- > 0) return;
  error_ = faults.error;
  if (error_ == CUDA_ERROR_ILLEGAL_ADDRESS) gpu_->poison = error_;
}

CUresult Entry::Enqueue(CUstream stream, std::function<void()> work) const {
  auto* found = gpu_->Find<FakeStream>(stream);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  found->queue.push_back(std::move(work));
  return CUDA_SUCCESS;
}

Driver FakeDriver() {
  Driver driver;
  AddFakeCuda(driver);
  AddFakeKernels(driver);
  AddFakeGraphs(driver);
  AddFakeNvrtc(driver);
  AddFakeCublas(driver);
  return driver;
}

void SetFaults(const Faults& faults) {
  const MutexLock lock(SharedMutex());
  Shared().faults = faults;
  Shared().counts = {};
}

Counts GetCounts() {
  const MutexLock lock(SharedMutex());
  return Shared().counts;
}

void Poison(int ordinal) {
  const MutexLock lock(SharedMutex());
  Shared().gpus[ordinal].poison = CUDA_ERROR_ILLEGAL_ADDRESS;
}

}  // namespace halfpipe::cuda::fake
