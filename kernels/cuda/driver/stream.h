// A CUDA stream with the buffers that its work needs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/context.h"

namespace halfpipe::cuda {

// A compiled kernel, loaded into a context.
class Kernel {
 public:
  static absl::StatusOr<std::shared_ptr<const Kernel>> Load(Context& context,
                                                            std::shared_ptr<const Cubin> cubin);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  CUfunction function() const { return function_; }
  int64_t bytes() const { return cubin_->bytes(); }

 private:
  Kernel(Context& context, std::shared_ptr<const Cubin> cubin)
      : context_(context), cubin_(std::move(cubin)) {}

  Context& context_;
  // Kept alive because modules load lazily, so the driver may read the image later.
  const std::shared_ptr<const Cubin> cubin_;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

// The size of a launch.
struct Grid {
  int64_t blocks = 1;
  int threads = kernel::kBlockThreads;
  int shared_bytes = 0;  // dynamic shared memory, at most Properties::block_shared_bytes
};

// One thread uses it at a time, with the context current. Work is queued unless a method says
// that it waits.
class Stream {
 public:
  static absl::StatusOr<std::unique_ptr<Stream>> Create(Context& context, int64_t staging_bytes);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  CUstream handle() const { return stream_; }
  // Scratch for one launch, of cuBLASLt or another kernel.
  const DeviceMemory& workspace() const { return workspace_; }
  // For blocks that count their arrivals. They are all zero before a launch, which must leave them
  // so.
  const DeviceMemory& counters() const { return counters_; }

  absl::StatusOr<DeviceMemory> Scratch(int64_t bytes) {
    return context_.AllocateOn(stream_, bytes);
  }
  absl::Status Clear(const DeviceMemory& memory);
  // Copies through pinned staging buffers, so `source` may be reused as soon as this returns.
  absl::Status Upload(Word target, const void* source, int64_t bytes);
  // Within the GPU's memory.
  absl::Status Copy(Word target, Word source, int64_t bytes);
  // Waits until the bytes have arrived.
  absl::Status Download(void* target, Word source, int64_t bytes);
  // Copies the kernel's one parameter, which has at least as many bytes as the kernel declares.
  absl::Status Launch(std::shared_ptr<const Kernel> kernel, const Grid& grid,
                      std::span<const std::byte> parameter);
  absl::Status Wait();
  // The GPU's time in seconds for the work that `enqueue` queues on this stream. Waits for it. The
  // time includes any gap in which the GPU waits for the host, so warm `enqueue` up first.
  absl::StatusOr<double> Time(absl::FunctionRef<absl::Status()> enqueue);

 private:
  // A pinned buffer. While the GPU copies one of the two, the host fills or drains the other.
  struct Staging {
    void* pinned = nullptr;
    CUevent copied = nullptr;
  };

  Stream(Context& context, int64_t staging_bytes)
      : context_(context), driver_(context.driver()), staging_bytes_(staging_bytes) {}

  absl::Status MarkCopy(CUresult copy, const Staging& staging);

  Context& context_;
  const Driver& driver_;
  const int64_t staging_bytes_;
  CUstream stream_ = nullptr;
  std::array<Staging, 2> staging_;
  size_t uploads_ = 0;
  DeviceMemory workspace_;
  DeviceMemory counters_;
  // Keeps queued kernels loaded until they have run, even if the cache evicts them.
  std::vector<std::shared_ptr<const Kernel>> queued_;
};

template <typename T>
std::span<const std::byte> BytesOf(const T& parameter) {
  return std::as_bytes(std::span(&parameter, 1));
}

}  // namespace halfpipe::cuda
