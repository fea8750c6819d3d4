#include "kernels/cuda/driver/stream.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/graph_cache.h"
#include "kernels/cuda/driver/tuning.h"

namespace halfpipe::cuda {

absl::StatusOr<std::shared_ptr<const Kernel>> Kernel::Load(Context& context,
                                                           std::shared_ptr<const Cubin> cubin) {
  const Context::Scope scope(context);
  const Driver& driver = context.driver();
  std::shared_ptr<Kernel> kernel(new Kernel(context, std::move(cubin)));
  HP_RETURN_IF_ERROR(context.Check(
      driver.cuModuleLoadData(&kernel->module_, kernel->cubin_->image.data()), "loading a kernel"));
  HP_RETURN_IF_ERROR(
      context.Check(driver.cuModuleGetFunction(&kernel->function_, kernel->module_, kKernelName),
                    "loading a kernel"));
  // A launch may ask for more than 48 KiB of shared memory only if its kernel has opted in.
  int static_bytes = 0;
  HP_RETURN_IF_ERROR(
      context.Check(driver.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                                              kernel->function_),
                    "loading a kernel"));
  HP_RETURN_IF_ERROR(context.Check(
      driver.cuFuncSetAttribute(kernel->function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                context.properties().block_shared_bytes - static_bytes),
      "loading a kernel"));
  return kernel;
}

Kernel::~Kernel() {
  const Context::Scope scope(context_);
  if (module_ != nullptr) context_.driver().cuModuleUnload(module_);
}

absl::StatusOr<std::unique_ptr<Stream>> Stream::Create(Context& context, int64_t staging_bytes,
                                                       int64_t arena_bytes,
                                                       std::chrono::microseconds poll_time) {
  const Context::Scope scope(context);
  const Driver& driver = context.driver();
  std::unique_ptr<Stream> stream(new Stream(context, staging_bytes, poll_time));
  HP_RETURN_IF_ERROR(context.Check(driver.cuStreamCreate(&stream->stream_, CU_STREAM_NON_BLOCKING),
                                   "creating a stream"));
  for (Staging& staging : stream->staging_) {
    HP_RETURN_IF_ERROR(context.Check(driver.cuMemHostAlloc(&staging.pinned, staging_bytes, 0),
                                     "pinning host memory"));
    HP_RETURN_IF_ERROR(context.Check(
        driver.cuEventCreate(&staging.done, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC),
        "creating an event"));
  }
  // The sizes that cuBLAS's manual recommends.
  const int64_t workspace_bytes = context.properties().architecture >= 90 ? 32 * kMiB : 4 * kMiB;
  HP_ASSIGN_OR_RETURN(stream->workspace_, context.Allocate(workspace_bytes));
  // Work that needs more scratch than this takes long enough to hide an allocation.
  HP_ASSIGN_OR_RETURN(stream->arena_, context.Allocate(std::min(arena_bytes, workspace_bytes)));
  stream->arena_ranges_ = RangeAllocator(stream->arena_.bytes(), kMemoryAlignment);
  constexpr int64_t kCounterBytes = 4096;
  HP_ASSIGN_OR_RETURN(stream->counters_, context.Allocate(kCounterBytes));
  HP_RETURN_IF_ERROR(stream->Clear(stream->counters_));
  HP_RETURN_IF_ERROR(stream->Wait());
  return stream;
}

Stream::~Stream() {
  const Context::Scope scope(context_);
  for (const Staging& staging : staging_) {
    if (staging.done != nullptr) driver_.cuEventDestroy(staging.done);
    if (staging.pinned != nullptr) driver_.cuMemFreeHost(staging.pinned);
  }
  if (stream_ != nullptr) driver_.cuStreamDestroy(stream_);
}

CUstream Stream::handle() {
  SendRun();
  is_busy_ = true;
  return stream_;
}

void Stream::UseGraphs(GraphCache* graphs) {
  SendRun();
  graphs_ = graphs;
}

absl::StatusOr<DeviceMemory> Stream::Scratch(int64_t bytes) {
  if (bytes == 0) return DeviceMemory();
  if (const std::optional<int64_t> offset = arena_ranges_.Allocate(bytes)) {
    return DeviceMemory(*this, arena_.address() + *offset, bytes);
  }
  HP_ASSIGN_OR_RETURN(DeviceMemory memory, Allocate(bytes));
  memory.SetOwner(*this);
  return memory;
}

// It does no harm that the allocation overtakes launches that are held back.
absl::StatusOr<DeviceMemory> Stream::Allocate(int64_t bytes) {
  is_busy_ = true;
  return context_.AllocateOn(stream_, bytes);
}

void Stream::TakeBack(Word address, int64_t bytes) {
  const int64_t offset = address - arena_.address();
  if (offset >= 0 && offset < arena_.bytes()) return arena_ranges_.Free(offset, bytes);
  context_.FreeOn(handle(), address, bytes);
}

absl::Status Stream::Clear(Word target, int64_t bytes) {
  return context_.Check(driver_.cuMemsetD8Async(target, 0, bytes, handle()), "clearing memory");
}

void Stream::Staging::Drain(bool deliver) {
  if (deliver) {
    for (const Download& one : downloads) std::memcpy(one.target, one.pinned, one.bytes);
  }
  downloads.clear();
  used_bytes = 0;
}

absl::StatusOr<std::byte*> Stream::ReservePinned(int64_t bytes) {
  if (staging_[filling_].used_bytes + bytes > staging_bytes_) {
    HP_RETURN_IF_ERROR(context_.Check(driver_.cuEventRecord(staging_[filling_].done, handle()),
                                      "copying a tensor"));
    Staging& other = staging_[1 - filling_];
    if (other.used_bytes > 0) HP_RETURN_IF_ERROR(Await(other.done));
    other.Drain(/*deliver=*/true);
    filling_ = 1 - filling_;
  }
  Staging& staging = staging_[filling_];
  std::byte* pinned = static_cast<std::byte*>(staging.pinned) + staging.used_bytes;
  staging.used_bytes += RoundUp(bytes, kMemoryAlignment);
  return pinned;
}

absl::Status Stream::Upload(Word target, const void* source, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += staging_bytes_) {
    const int64_t size = std::min(staging_bytes_, bytes - done);
    HP_ASSIGN_OR_RETURN(std::byte* const pinned, ReservePinned(size));
    std::memcpy(pinned, static_cast<const std::byte*>(source) + done, size);
    HP_RETURN_IF_ERROR(context_.Check(
        driver_.cuMemcpyHtoDAsync(target + done, pinned, size, handle()), "copying a tensor"));
  }
  return absl::OkStatus();
}

absl::Status Stream::Copy(Word target, Word source, int64_t bytes) {
  return context_.Check(driver_.cuMemcpyDtoDAsync(target, source, bytes, handle()),
                        "copying a tensor");
}

absl::Status Stream::StartDownload(void* target, Word source, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += staging_bytes_) {
    const int64_t size = std::min(staging_bytes_, bytes - done);
    HP_ASSIGN_OR_RETURN(std::byte* const pinned, ReservePinned(size));
    HP_RETURN_IF_ERROR(context_.Check(
        driver_.cuMemcpyDtoHAsync(pinned, source + done, size, handle()), "copying a tensor"));
    staging_[filling_].downloads.push_back({static_cast<std::byte*>(target) + done, pinned, size});
  }
  return absl::OkStatus();
}

absl::Status Stream::Download(void* target, Word source, int64_t bytes) {
  absl::Status started = StartDownload(target, source, bytes);
  HP_RETURN_IF_ERROR(Wait());
  return started;
}

absl::Status Stream::LaunchNow(const Kernel& kernel, const Grid& grid, const std::byte* parameter) {
  void* bytes = const_cast<std::byte*>(parameter);
  return context_.Check(
      driver_.cuLaunchKernel(kernel.function(), static_cast<unsigned>(grid.blocks), 1, 1,
                             grid.threads, 1, 1, grid.shared_bytes, stream_, &bytes, nullptr),
      "launching a kernel");
}

absl::Status Stream::Launch(std::shared_ptr<const Kernel> kernel, const Grid& grid,
                            std::span<const std::byte> parameter) {
  HP_RETURN_IF_ERROR(launch_status_);
  is_busy_ = true;
  if (graphs_ == nullptr) {
    if (queued_.empty() || queued_.back() != kernel) queued_.push_back(std::move(kernel));
    return LaunchNow(*queued_.back(), grid, parameter.data());
  }
  run_.launches.push_back({std::move(kernel), grid, run_.parameters.size(), parameter.size()});
  run_.parameters.insert(run_.parameters.end(), parameter.begin(), parameter.end());
  run_.parameters.resize(RoundUp(std::ssize(run_.parameters), alignof(std::max_align_t)));
  if (std::ssize(run_.launches) >= graphs_->run_length()) SendRun();
  return launch_status_;
}

void Stream::SendRun() {
  if (run_.launches.empty()) return;
  const absl::StatusOr<bool> replayed = graphs_->Launch(run_, stream_);
  launch_status_ = replayed.status();
  for (LaunchRun::Launch& launch : run_.launches) {
    if (launch_status_.ok() && !*replayed) {
      launch_status_ = LaunchNow(*launch.kernel, launch.grid, run_.ParameterOf(launch));
    }
    queued_.push_back(std::move(launch.kernel));
  }
  run_.launches.clear();
  run_.parameters.clear();
}

absl::Status Stream::Await(CUevent event) {
  const auto deadline = std::chrono::steady_clock::now() + poll_time_;
  while (driver_.cuEventQuery(event) == CUDA_ERROR_NOT_READY &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
  // This sleeps if the work is not done, and otherwise only reports how it went.
  return context_.CheckWait(driver_.cuEventSynchronize(event));
}

absl::Status Stream::Wait() {
  if (!is_busy_) return launch_status_;
  CUevent done = staging_[filling_].done;
  const absl::Status recorded = context_.Check(driver_.cuEventRecord(done, handle()), "waiting");
  // The work must end even if there is no event to wait for.
  absl::Status status =
      recorded.ok() ? Await(done) : context_.CheckWait(driver_.cuStreamSynchronize(stream_));
  for (Staging& staging : staging_) staging.Drain(/*deliver=*/status.ok());
  queued_.clear();
  is_busy_ = false;
  status.Update(recorded);
  status.Update(launch_status_);
  return status;
}

absl::Status Stream::Finish() {
  UseGraphs(nullptr);
  absl::Status status = Wait();
  launch_status_ = absl::OkStatus();
  return status;
}

absl::StatusOr<double> Stream::Time(absl::FunctionRef<absl::Status()> enqueue) {
  const auto check = [&](CUresult result) { return context_.Check(result, "timing a kernel"); };
  std::array<CUevent, 2> events = {};
  const absl::Cleanup destroy = [&] {
    for (CUevent event : events) {
      if (event != nullptr) driver_.cuEventDestroy(event);
    }
  };
  for (CUevent& event : events) {
    HP_RETURN_IF_ERROR(check(driver_.cuEventCreate(&event, CU_EVENT_DEFAULT)));
  }
  // The GPU would idle while a launch is held back.
  const absl::Cleanup restore = [this, graphs = graphs_] { UseGraphs(graphs); };
  UseGraphs(nullptr);
  HP_RETURN_IF_ERROR(check(driver_.cuEventRecord(events[0], handle())));
  HP_RETURN_IF_ERROR(enqueue());
  HP_RETURN_IF_ERROR(check(driver_.cuEventRecord(events[1], handle())));
  HP_RETURN_IF_ERROR(Wait());
  float milliseconds = 0;
  HP_RETURN_IF_ERROR(check(driver_.cuEventElapsedTime(&milliseconds, events[0], events[1])));
  return milliseconds * 1e-3;
}

}  // namespace halfpipe::cuda
