// A fake of the CUDA driver API, except for the calls that load and launch kernels.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "kernels/cuda/testing/fake_state.h"

namespace halfpipe::cuda::fake {
namespace {

struct Pool {};
struct Event {
  FakeStream* stream = nullptr;
  int64_t position = 0;
  unsigned flags = 0;
};

bool SkipsMemory(size_t bytes) { return Shared().faults.skips_kernels && bytes >= size_t{1} << 20; }

CUresult RunUntil(const FakeGpu& gpu, FakeStream& stream, int64_t position) {
  while (stream.completed < position && !stream.queue.empty() && gpu.poison == CUDA_SUCCESS) {
    stream.queue.front()();
    stream.queue.pop_front();
    ++stream.completed;
  }
  return gpu.poison;
}

CUresult cuInit(unsigned /*flags*/) {
  return Shared().faults.gpu_count == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = Shared().faults.driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = Shared().faults.gpu_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < kGpuCount ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "Fake GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const FakeGpu gpu{.ordinal = device};
  const int architecture = gpu.architecture();
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, Shared().faults.multiprocessors},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu.block_shared_bytes()},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'500'000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'000'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 4096},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1}};
  *value = values.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const MutexLock lock(SharedMutex());
  FakeGpu& gpu = Shared().gpus[device];
  gpu.ordinal = device;
  ++gpu.retains;
  *context = reinterpret_cast<CUcontext>(&gpu);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const MutexLock lock(SharedMutex());
  FakeGpu& gpu = Shared().gpus[device];
  if (--gpu.retains > 0) return CUDA_SUCCESS;
  const bool leaks = !gpu.memory.empty() || !gpu.pinned.empty() || !gpu.handles.empty();
  if (leaks && gpu.poison == CUDA_SUCCESS) Reject("a context to release with things still in it");
  for (const auto& [address, allocation] : gpu.memory) std::free(std::bit_cast<void*>(address));
  for (const auto& [address, bytes] : gpu.pinned) std::free(const_cast<void*>(address));
  for (const auto& [handle, destroy] : gpu.handles) destroy();
  gpu = {};
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  PushContext(reinterpret_cast<FakeGpu*>(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(PopContext());
  return *context != nullptr ? CUDA_SUCCESS : Reject("no context to pop");
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  HP_ENTER();
  *total = Shared().faults.memory_bytes;
  *free = *total - entry.gpu().used_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* options) {
  HP_ENTER();
  if (options->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      options->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      options->location.id != entry.gpu().ordinal) {
    return Reject("a pool that is not on this device");
  }
  entry.gpu().Create(pool, new Pool);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute /*attribute*/, void*) {
  HP_ENTER();
  return entry.gpu().Owns(pool) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

template <typename Handle>
CUresult Destroy(Handle handle) {
  HP_ENTER(Entry::kReleasing);
  return entry.gpu().Destroy(handle);
}
constexpr auto cuMemPoolDestroy = Destroy<CUmemoryPool>;
constexpr auto cuEventDestroy = Destroy<CUevent>;

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  HP_ENTER();
  FakeGpu& gpu = entry.gpu();
  const auto size = static_cast<int64_t>(bytes);
  if (bytes == 0 || !gpu.Owns(pool)) return Reject("an empty allocation, or no pool");
  if (gpu.used_bytes + size > Shared().faults.memory_bytes - Shared().faults.stolen_bytes) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  void* block = nullptr;
  if (posix_memalign(&block, 256, bytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  // NaN in every float type. Filling all of each stream's workspace would take most of a test's
  // time.
  constexpr size_t kMostFilledBytes = size_t{1} << 20;
  std::memset(block, 0xff, std::min(bytes, kMostFilledBytes));
  *address = reinterpret_cast<CUdeviceptr>(block);
  Allocation& allocation = gpu.memory[*address] = {.bytes = size};
  gpu.used_bytes += size;
  ++Shared().counts.allocations;
  Shared().counts.peak_bytes = std::max(Shared().counts.peak_bytes, gpu.used_bytes);
  return entry.Enqueue(stream, [&allocation] { allocation.usable = true; });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  HP_ENTER(Entry::kReleasing);
  FakeGpu& gpu = entry.gpu();
  auto* queue = gpu.Find<FakeStream>(stream);
  const auto found = gpu.memory.find(address);
  if (queue == nullptr || found == gpu.memory.end() || found->second.release_queued) {
    return Reject("memory to free that is not allocated");
  }
  found->second.release_queued = true;
  gpu.used_bytes -= found->second.bytes;
  queue->queue.emplace_back([&gpu, found] {
    if (!found->second.usable) return Crash(gpu, "memory to free before its allocation");
    std::free(std::bit_cast<void*>(found->first));
    gpu.memory.erase(found);
  });
  // Allocations take effect as late as CUDA allows, and frees as early, to expose ordering bugs.
  return queue->queue.size() == 1 ? RunUntil(gpu, *queue, queue->completed + 1) : CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  HP_ENTER();
  *address = std::malloc(bytes);
  entry.gpu().pinned[*address] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  HP_ENTER(Entry::kReleasing);
  if (entry.gpu().pinned.erase(address) == 0) return Reject("host memory that it did not pin");
  std::free(address);
  return CUDA_SUCCESS;
}

// A copy from pageable memory is legal, but would block.
bool CanCopy(FakeGpu& gpu, const void* host, CUdeviceptr device, size_t bytes) {
  const auto holds = [&](const auto& pinned) {
    const auto offset = std::bit_cast<uintptr_t>(host) - std::bit_cast<uintptr_t>(pinned.first);
    return offset < pinned.second && bytes <= pinned.second - offset;
  };
  if (std::ranges::none_of(gpu.pinned, holds)) Crash(gpu, "a copy that is not pinned");
  if (!gpu.Holds(device, static_cast<int64_t>(bytes))) Crash(gpu, "a copy outside its memory");
  return gpu.poison == CUDA_SUCCESS && !SkipsMemory(bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  HP_ENTER();
  Shared().counts.uploaded_bytes += static_cast<int64_t>(bytes);
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    if (CanCopy(gpu, source, target, bytes))
      std::memcpy(std::bit_cast<void*>(target), source, bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  HP_ENTER();
  Shared().counts.downloaded_bytes += static_cast<int64_t>(bytes);
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    if (CanCopy(gpu, target, source, bytes))
      std::memcpy(target, std::bit_cast<void*>(source), bytes);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  HP_ENTER();
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    const auto size = static_cast<int64_t>(bytes);
    if (!gpu.Holds(target, size) || !gpu.Holds(source, size))
      return Crash(gpu, "no memory to copy");
    if (SkipsMemory(bytes)) return;
    std::memcpy(std::bit_cast<void*>(target), std::bit_cast<void*>(source), bytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
  HP_ENTER();
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    if (!gpu.Holds(target, static_cast<int64_t>(bytes))) return Crash(gpu, "no memory to clear");
    if (!SkipsMemory(bytes)) std::memset(std::bit_cast<void*>(target), value, bytes);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  HP_ENTER();
  entry.gpu().Create(stream, new FakeStream);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const Entry entry;
  // A wait reports the faults of work that ran.
  if (entry.error() != CUDA_SUCCESS) return entry.gpu().poison = entry.error();
  auto* found = entry.gpu().Find<FakeStream>(stream);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  ++Shared().counts.waits;
  ++Shared().counts.spinning_waits;
  return RunUntil(entry.gpu(), *found, std::numeric_limits<int64_t>::max());
}

CUresult cuStreamDestroy(CUstream stream) {
  HP_ENTER(Entry::kReleasing);
  const auto* found = entry.gpu().Find<FakeStream>(stream);
  if (found != nullptr && !found->queue.empty()) Reject("work that nobody waited for");
  return entry.gpu().Destroy(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  HP_ENTER();
  entry.gpu().Create(event, new Event{.flags = flags});
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  HP_ENTER();
  auto* found = entry.gpu().Find<Event>(event);
  auto* on = entry.gpu().Find<FakeStream>(stream);
  if (found == nullptr || on == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  *found = {on, on->completed + static_cast<int64_t>(on->queue.size()), found->flags};
  return CUDA_SUCCESS;
}

// Polling is waiting too: each call runs one more piece of work. How often it is called depends on
// the clock, so it is not counted among the calls that can fail.
CUresult cuEventQuery(CUevent event) {
  HP_ENTER(Entry::kReleasing);
  const auto* found = entry.gpu().Find<Event>(event);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (found->stream == nullptr || found->stream->completed >= found->position) return CUDA_SUCCESS;
  RunUntil(entry.gpu(), *found->stream, found->stream->completed + 1);
  return CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  const Entry entry;
  if (entry.error() != CUDA_SUCCESS) return entry.gpu().poison = entry.error();
  const auto* found = entry.gpu().Find<Event>(event);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  ++Shared().counts.waits;
  if ((found->flags & CU_EVENT_BLOCKING_SYNC) == 0) ++Shared().counts.spinning_waits;
  if (found->stream == nullptr) return CUDA_SUCCESS;
  return RunUntil(entry.gpu(), *found->stream, found->position);
}

// Each thing that was queued takes a millisecond.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  HP_ENTER();
  const auto* first = entry.gpu().Find<Event>(start);
  const auto* last = entry.gpu().Find<Event>(end);
  if (first == nullptr || last == nullptr || first->stream == nullptr || last->stream == nullptr ||
      ((first->flags | last->flags) & CU_EVENT_DISABLE_TIMING) != 0) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (last->stream->completed < last->position) return CUDA_ERROR_NOT_READY;
  *milliseconds = static_cast<float>(last->position - first->position);
  return CUDA_SUCCESS;
}

}  // namespace

void AddFakeCuda(Driver& driver) { HP_CUDA_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
