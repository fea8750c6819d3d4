// A CUDA stream with the buffers that its work needs.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/base/range_allocator.h"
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

  friend bool operator==(const Grid&, const Grid&) = default;
};

// Launches that follow each other on a stream with nothing in between.
struct LaunchRun {
  struct Launch {
    std::shared_ptr<const Kernel> kernel;
    Grid grid;
    // The part of `parameters` that is this launch's.
    size_t offset = 0;
    size_t bytes = 0;
  };

  const std::byte* ParameterOf(const Launch& launch) const { return &parameters[launch.offset]; }

  std::vector<Launch> launches;
  std::vector<std::byte> parameters;
};

class GraphCache;

// One thread uses it at a time, with the context current. Work is queued unless a method says
// that it waits. A launch may be held back, to go out with the next ones as a graph, but all work
// runs in the order of the calls. If such a launch fails, later launches and waits return the
// error, until Finish().
class Stream final : private MemoryOwner {
 public:
  // The scratch arena has at most `arena_bytes`. A wait polls for `poll_time`, and then sleeps.
  static absl::StatusOr<std::unique_ptr<Stream>> Create(Context& context, int64_t staging_bytes,
                                                        int64_t arena_bytes = 0,
                                                        std::chrono::microseconds poll_time = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // For one call that queues work by itself. Ask again for each, since this first sends the
  // launches that are held back.
  CUstream handle();
  // Scratch for one launch, of cuBLASLt or another kernel.
  const DeviceMemory& workspace() const { return workspace_; }
  // For blocks that count their arrivals. They are all zero before a launch, which must leave them
  // so.
  const DeviceMemory& counters() const { return counters_; }
  // Until the next call or Finish(). With null, each launch goes out at once.
  void UseGraphs(GraphCache* graphs);

  // For work on this stream alone, which may still be queued when the memory is destroyed. That
  // must happen before the stream changes hands. It holds whatever earlier work left there.
  absl::StatusOr<DeviceMemory> Scratch(int64_t bytes);
  // As Context::AllocateOn().
  absl::StatusOr<DeviceMemory> Allocate(int64_t bytes);
  // Frees the result of Allocate(), on any stream, once the work that is queued here has run.
  void Free(DeviceMemory memory) { memory.SetOwner(*this); }

  absl::Status Clear(Word target, int64_t bytes);
  absl::Status Clear(const DeviceMemory& memory) { return Clear(memory.address(), memory.bytes()); }
  // Copies through pinned staging buffers, so `source` may be reused as soon as this returns.
  absl::Status Upload(Word target, const void* source, int64_t bytes);
  // Within the GPU's memory.
  absl::Status Copy(Word target, Word source, int64_t bytes);
  // The bytes have arrived after the next Wait(). `target` must last until then, even on failure.
  absl::Status StartDownload(void* target, Word source, int64_t bytes);
  // Waits until the bytes have arrived.
  absl::Status Download(void* target, Word source, int64_t bytes);
  // Copies the kernel's one parameter, which has at least as many bytes as the kernel declares.
  absl::Status Launch(std::shared_ptr<const Kernel> kernel, const Grid& grid,
                      std::span<const std::byte> parameter);
  // Costs nothing if no work has been queued since the last time.
  absl::Status Wait();
  // Waits, and readies the stream for its next user.
  absl::Status Finish();
  // The GPU's time in seconds for the work that `enqueue` queues on this stream. Waits for it. The
  // time includes any gap in which the GPU waits for the host, so warm `enqueue` up first.
  absl::StatusOr<double> Time(absl::FunctionRef<absl::Status()> enqueue);

 private:
  // A pinned buffer, which copies fill from its start. While the GPU copies one of the two, the
  // host fills or drains the other.
  struct Staging {
    struct Download {
      void* target;
      const std::byte* pinned;
      int64_t bytes;
    };

    void* pinned = nullptr;
    int64_t used_bytes = 0;
    std::vector<Download> downloads;
    // Recorded after the buffer's last copy.
    CUevent done = nullptr;

    // Ends the downloads, whose bytes must have arrived if `deliver` is set, and empties the
    // buffer.
    void Drain(bool deliver);
  };

  Stream(Context& context, int64_t staging_bytes, std::chrono::microseconds poll_time)
      : context_(context),
        driver_(context.driver()),
        staging_bytes_(staging_bytes),
        poll_time_(poll_time) {}

  void TakeBack(Word address, int64_t bytes) override;
  // At most `staging_bytes_` of pinned memory, for one copy. It may wait for earlier copies.
  absl::StatusOr<std::byte*> ReservePinned(int64_t bytes);
  absl::Status LaunchNow(const Kernel& kernel, const Grid& grid, const std::byte* parameter);
  void SendRun();
  absl::Status Await(CUevent event);

  Context& context_;
  const Driver& driver_;
  const int64_t staging_bytes_;
  const std::chrono::microseconds poll_time_;
  CUstream stream_ = nullptr;
  std::array<Staging, 2> staging_;
  size_t filling_ = 0;  // an index into `staging_`
  DeviceMemory workspace_;
  DeviceMemory counters_;
  // Scratch that fits costs no driver call, and has the same address in each job of a plan.
  DeviceMemory arena_;
  RangeAllocator arena_ranges_{0, kMemoryAlignment};

  GraphCache* graphs_ = nullptr;
  LaunchRun run_;         // held back
  bool is_busy_ = false;  // work has been queued since the last wait
  // The error of a launch that was held back. No later one runs, since its inputs are undefined.
  absl::Status launch_status_;
  // Keeps queued kernels loaded until they have run, even if the cache evicts them.
  std::vector<std::shared_ptr<const Kernel>> queued_;
};

template <typename T>
std::span<const std::byte> BytesOf(const T& parameter) {
  return std::as_bytes(std::span(&parameter, 1));
}

}  // namespace halfpipe::cuda
