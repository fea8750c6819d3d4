#include "kernels/cuda/driver/context.h"

#include <array>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/driver/tuning.h"

namespace halfpipe::cuda {

// A failed push is not reported here, because the driver call that needs the context then fails.
Context::Scope::Scope(const Context& context)
    : driver_(context.driver_),
      pushed_(driver_.cuCtxPushCurrent(context.context_) == CUDA_SUCCESS) {}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

absl::StatusOr<std::unique_ptr<Context>> Context::Open(const Driver& driver, int ordinal,
                                                       std::function<bool()> reclaim) {
  std::unique_ptr<Context> context(new Context(driver, std::move(reclaim)));
  context->properties_.name = absl::StrCat("cuda:", ordinal);
  HP_RETURN_IF_ERROR(context->Check(driver.cuDeviceGet(&context->device_, ordinal), "opening it"));
  HP_RETURN_IF_ERROR(context->ReadProperties());
  CUcontext primary = nullptr;
  HP_RETURN_IF_ERROR(context->Check(driver.cuDevicePrimaryCtxRetain(&primary, context->device_),
                                    "creating its context"));
  context->context_ = primary;
  HP_RETURN_IF_ERROR(context->CreatePool(ordinal));
  return context;
}

Context::~Context() {
  if (context_ == nullptr) return;
  {
    const Scope scope(*this);
    if (pool_stream_ != nullptr) {
      driver_.cuStreamSynchronize(pool_stream_);
      driver_.cuStreamDestroy(pool_stream_);
    }
    if (pool_ != nullptr) driver_.cuMemPoolDestroy(pool_);
  }
  driver_.cuDevicePrimaryCtxRelease(device_);
}

absl::Status Context::ReadProperties() {
  std::array<char, 256> model = {};
  absl::Status status =
      Check(driver_.cuDeviceGetName(model.data(), model.size() - 1, device_), "reading its name");
  const auto read = [&](CUdevice_attribute attribute) {
    int value = 0;
    status.Update(
        Check(driver_.cuDeviceGetAttribute(&value, attribute, device_), "reading its properties"));
    return value;
  };
  properties_.model = model.data();
  properties_.architecture = 10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                             read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  properties_.multiprocessors = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties_.l2_bytes = read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  properties_.block_shared_bytes = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  // Clocks are in kilohertz, and memory transfers on both clock edges.
  properties_.cycles_per_second = 1e3 * read(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  properties_.memory_bytes_per_second = 2e3 * read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                                        read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  const bool has_pools = read(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  HP_RETURN_IF_ERROR(status);

  if (properties_.architecture < 75) {
    return absl::FailedPreconditionError(absl::StrCat(properties_.model, " is sm_",
                                                      properties_.architecture,
                                                      ", and the oldest supported is sm_75"));
  }
  if (!has_pools) {
    return absl::FailedPreconditionError(
        absl::StrCat(properties_.model, " has no stream-ordered memory pools"));
  }
  return absl::OkStatus();
}

absl::Status Context::CreatePool(int ordinal) {
  const Scope scope(*this);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  HP_RETURN_IF_ERROR(Check(driver_.cuMemGetInfo(&free_bytes, &total_bytes), "reading its memory"));
  // The last tenth is left for loaded kernels, cuBLASLt and fragmentation of the pool.
  properties_.memory_limit_bytes = static_cast<int64_t>(free_bytes / 10 * 9);

  CUmemPoolProps options = {};
  options.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  options.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  options.location.id = ordinal;
  HP_RETURN_IF_ERROR(Check(driver_.cuMemPoolCreate(&pool_, &options), "creating a memory pool"));
  // By default, every synchronization would return the pool's free memory to the system.
  cuuint64_t keep_all = std::numeric_limits<cuuint64_t>::max();
  HP_RETURN_IF_ERROR(
      Check(driver_.cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all),
            "setting up a memory pool"));
  return Check(driver_.cuStreamCreate(&pool_stream_, CU_STREAM_NON_BLOCKING), "creating a stream");
}

absl::Status Context::health() const {
  const MutexLock lock(health_mutex_);
  return health_;
}

absl::Status Context::Lose(const absl::Status& cause) {
  const MutexLock lock(health_mutex_);
  health_.Update(
      absl::UnavailableError(absl::StrCat(properties_.name, " is lost: ", cause.message())));
  return health_;
}

absl::Status Context::Check(CUresult result, absl::string_view action) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  absl::Status status = ToStatus(driver_, result, action);
  return absl::IsUnavailable(status) ? Lose(status) : status;
}

absl::Status Context::CheckWait(CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return Lose(ToStatus(driver_, result, "running its work"));
}

absl::StatusOr<CUdeviceptr> Context::TryAllocate(CUstream stream, int64_t bytes) {
  CUdeviceptr address = 0;
  const int64_t used = used_bytes_.fetch_add(bytes);
  const CUresult result = used + bytes > properties_.memory_limit_bytes
                              ? CUDA_ERROR_OUT_OF_MEMORY
                              : driver_.cuMemAllocFromPoolAsync(&address, bytes, pool_, stream);
  if (result == CUDA_SUCCESS) return address;
  used_bytes_ -= bytes;
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return Check(result, "allocating memory");
  return absl::ResourceExhaustedError(absl::StrCat(
      properties_.name, " has no memory for ", DivideUp(bytes, kMiB), " MiB more; ", used / kMiB,
      " of its ", properties_.memory_limit_bytes / kMiB, " MiB are in use"));
}

absl::StatusOr<DeviceMemory> Context::AllocateOn(CUstream stream, int64_t bytes) {
  if (bytes == 0) return DeviceMemory();
  const Scope scope(*this);
  absl::StatusOr<CUdeviceptr> address = TryAllocate(stream, bytes);
  while (absl::IsResourceExhausted(address.status()) && bytes <= properties_.memory_limit_bytes &&
         reclaim_()) {
    address = TryAllocate(stream, bytes);
  }
  HP_RETURN_IF_ERROR(address.status());
  return DeviceMemory(*this, static_cast<Word>(*address), bytes);
}

bool Context::MakeRoom(int64_t bytes) {
  if (bytes > properties_.memory_limit_bytes) return false;
  while (used_bytes_ + bytes > properties_.memory_limit_bytes) {
    if (!reclaim_()) return false;
  }
  return true;
}

void Context::FreeOn(CUstream stream, Word address, int64_t bytes) {
  const Scope scope(*this);
  Check(driver_.cuMemFreeAsync(address, stream), "freeing memory").IgnoreError();
  used_bytes_ -= bytes;
}

absl::StatusOr<DeviceMemory> Context::Allocate(int64_t bytes) {
  const Scope scope(*this);
  HP_ASSIGN_OR_RETURN(DeviceMemory memory, AllocateOn(pool_stream_, bytes));
  HP_RETURN_IF_ERROR(CheckWait(driver_.cuStreamSynchronize(pool_stream_)));
  return memory;
}

}  // namespace halfpipe::cuda
