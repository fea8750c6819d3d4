#include "kernels/cuda/driver/stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/codegen/kernel_source.h"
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

absl::StatusOr<std::unique_ptr<Stream>> Stream::Create(Context& context, int64_t staging_bytes) {
  const Context::Scope scope(context);
  const Driver& driver = context.driver();
  std::unique_ptr<Stream> stream(new Stream(context, staging_bytes));
  HP_RETURN_IF_ERROR(context.Check(driver.cuStreamCreate(&stream->stream_, CU_STREAM_NON_BLOCKING),
                                   "creating a stream"));
  for (Staging& staging : stream->staging_) {
    HP_RETURN_IF_ERROR(context.Check(driver.cuMemHostAlloc(&staging.pinned, staging_bytes, 0),
                                     "pinning host memory"));
    HP_RETURN_IF_ERROR(context.Check(driver.cuEventCreate(&staging.copied, CU_EVENT_DISABLE_TIMING),
                                     "creating an event"));
  }
  // The sizes that cuBLAS's manual recommends.
  const int64_t workspace_bytes = context.properties().architecture >= 90 ? 32 * kMiB : 4 * kMiB;
  HP_ASSIGN_OR_RETURN(stream->workspace_, context.Allocate(workspace_bytes));
  constexpr int64_t kCounterBytes = 4096;
  HP_ASSIGN_OR_RETURN(stream->counters_, context.Allocate(kCounterBytes));
  HP_RETURN_IF_ERROR(stream->Clear(stream->counters_));
  HP_RETURN_IF_ERROR(stream->Wait());
  return stream;
}

Stream::~Stream() {
  const Context::Scope scope(context_);
  for (const Staging& staging : staging_) {
    if (staging.copied != nullptr) driver_.cuEventDestroy(staging.copied);
    if (staging.pinned != nullptr) driver_.cuMemFreeHost(staging.pinned);
  }
  if (stream_ != nullptr) driver_.cuStreamDestroy(stream_);
}

absl::Status Stream::Clear(const DeviceMemory& memory) {
  return context_.Check(driver_.cuMemsetD8Async(memory.address(), 0, memory.bytes(), stream_),
                        "clearing memory");
}

absl::Status Stream::MarkCopy(CUresult copy, const Staging& staging) {
  HP_RETURN_IF_ERROR(context_.Check(copy, "copying a tensor"));
  return context_.Check(driver_.cuEventRecord(staging.copied, stream_), "copying a tensor");
}

absl::Status Stream::Upload(Word target, const void* source, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += staging_bytes_) {
    const int64_t size = std::min(staging_bytes_, bytes - done);
    const Staging& staging = staging_[uploads_++ % 2];
    // An event that was never recorded counts as complete.
    HP_RETURN_IF_ERROR(context_.CheckWait(driver_.cuEventSynchronize(staging.copied)));
    std::memcpy(staging.pinned, static_cast<const std::byte*>(source) + done, size);
    HP_RETURN_IF_ERROR(
        MarkCopy(driver_.cuMemcpyHtoDAsync(target + done, staging.pinned, size, stream_), staging));
  }
  return absl::OkStatus();
}

absl::Status Stream::Copy(Word target, Word source, int64_t bytes) {
  return context_.Check(driver_.cuMemcpyDtoDAsync(target, source, bytes, stream_),
                        "copying a tensor");
}

absl::Status Stream::Download(void* target, Word source, int64_t bytes) {
  const int64_t pieces = DivideUp(bytes, staging_bytes_);
  const auto size_of = [&](int64_t piece) {
    return std::min(staging_bytes_, bytes - piece * staging_bytes_);
  };
  // Double buffering: each iteration queues the copy of one piece, and drains the piece before it.
  for (int64_t piece = 0; piece <= pieces; ++piece) {
    if (piece < pieces) {
      const Staging& staging = staging_[piece % 2];
      HP_RETURN_IF_ERROR(
          MarkCopy(driver_.cuMemcpyDtoHAsync(staging.pinned, source + piece * staging_bytes_,
                                             size_of(piece), stream_),
                   staging));
    }
    if (piece > 0) {
      const Staging& staging = staging_[(piece - 1) % 2];
      HP_RETURN_IF_ERROR(context_.CheckWait(driver_.cuEventSynchronize(staging.copied)));
      std::memcpy(static_cast<std::byte*>(target) + (piece - 1) * staging_bytes_, staging.pinned,
                  size_of(piece - 1));
    }
  }
  return absl::OkStatus();
}

absl::Status Stream::Launch(std::shared_ptr<const Kernel> kernel, const Grid& grid,
                            std::span<const std::byte> parameter) {
  CUfunction function = kernel->function();
  if (queued_.empty() || queued_.back() != kernel) queued_.push_back(std::move(kernel));
  void* bytes = const_cast<std::byte*>(parameter.data());
  return context_.Check(
      driver_.cuLaunchKernel(function, static_cast<unsigned>(grid.blocks), 1, 1, grid.threads, 1, 1,
                             grid.shared_bytes, stream_, &bytes, nullptr),
      "launching a kernel");
}

absl::Status Stream::Wait() {
  absl::Status status = context_.CheckWait(driver_.cuStreamSynchronize(stream_));
  queued_.clear();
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
  HP_RETURN_IF_ERROR(check(driver_.cuEventRecord(events[0], stream_)));
  HP_RETURN_IF_ERROR(enqueue());
  HP_RETURN_IF_ERROR(check(driver_.cuEventRecord(events[1], stream_)));
  HP_RETURN_IF_ERROR(Wait());
  float milliseconds = 0;
  HP_RETURN_IF_ERROR(check(driver_.cuEventElapsedTime(&milliseconds, events[0], events[1])));
  return milliseconds * 1e-3;
}

}  // namespace halfpipe::cuda
