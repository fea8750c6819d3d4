// What the fake libraries share.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>

#include "absl/strings/string_view.h"
#include "kernels/base/mutex.h"
#include "kernels/cuda/testing/fake_cuda.h"

// Begins a fake driver function, and returns from it if the call must fail.
#define HP_ENTER(...)             \
  const Entry entry{__VA_ARGS__}; \
  if (entry.error() != CUDA_SUCCESS) return entry.error()

// Puts the fake function `name` into the table `driver`.
#define HP_ADD(name) driver.name = name;

namespace halfpipe::cuda::fake {

// The fake's machine code is PTX that ends with this comment.
inline constexpr char kCubinSuffix[] = "// machine code\n";

struct Allocation {
  int64_t bytes = 0;
  // True from when its stream executes the allocation until it executes the free.
  bool usable = false;
  bool release_queued = false;
};

struct FakeGpu {
  int ordinal = 0;
  int retains = 0;
  CUresult poison = CUDA_SUCCESS;
  int64_t used_bytes = 0;
  std::map<CUdeviceptr, Allocation> memory;
  std::map<const void*, size_t, std::less<>> pinned;
  // Streams, events, modules, pools and cuBLASLt handles, with what deletes each.
  std::map<const void*, std::function<void()>> handles;

  int architecture() const { return kArchitectures.at(ordinal); }
  int block_shared_bytes() const {
    return (architecture() == 90 ? 227 : architecture() == 80 ? 163 : 64) << 10;
  }
  bool Holds(CUdeviceptr address, int64_t bytes) const;
  // For Counts::users. Words that are no address are ignored.
  void CountUser(std::span<const CUdeviceptr> words) const;

  template <typename Handle, typename T>
  void Create(Handle* handle, T* object) {
    handles[object] = [object] { delete object; };
    *handle = reinterpret_cast<Handle>(object);
  }
  // Null, and a failed test, unless the handle is alive in this context.
  template <typename T>
  T* Find(void* handle) const {
    return Owns(handle) ? static_cast<T*>(handle) : nullptr;
  }
  bool Owns(const void* handle) const;
  CUresult Destroy(const void* handle);
};

struct FakeStream {
  std::deque<std::function<void()>> queue;
  int64_t completed = 0;
};

struct State {
  Faults faults;
  Counts counts;
  std::array<FakeGpu, kGpuCount> gpus;
};

Mutex& SharedMutex();
// The caller holds SharedMutex(), most often through an Entry.
State& Shared();

// Fails the current test.
CUresult Reject(absl::string_view misuse);
// The same for a fault in queued work, which is found when the work runs and poisons the context.
void Crash(FakeGpu& gpu, absl::string_view misuse);

// One call into the driver. It holds the lock and finds the current context.
class Entry {
 public:
  enum Kind : uint8_t { kFallible, kReleasing };

  explicit Entry(Kind kind = kFallible);

  // If this is an error, the call must return it without doing anything.
  CUresult error() const { return error_; }
  FakeGpu& gpu() const { return *gpu_; }
  CUresult Enqueue(CUstream stream, std::function<void()> work) const;

 private:
  MutexLock lock_;
  FakeGpu* gpu_ = nullptr;
  CUresult error_ = CUDA_SUCCESS;
};

// Contexts that this thread has pushed.
void PushContext(FakeGpu* gpu);
FakeGpu* PopContext();

// The size of the parameter of a kernel that is loaded.
size_t ParameterBytes(CUfunction function);

void AddFakeCuda(Driver& driver);
void AddFakeKernels(Driver& driver);
void AddFakeGraphs(Driver& driver);
void AddFakeNvrtc(Driver& driver);
void AddFakeCublas(Driver& driver);

}  // namespace halfpipe::cuda::fake
