// What all jobs on one GPU share: streams, loaded kernels, tables, and copies of tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/base/mutex.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/context.h"
#include "kernels/cuda/driver/copy_cache.h"
#include "kernels/cuda/driver/kernel_loader.h"
#include "kernels/cuda/driver/once_cache.h"
#include "kernels/cuda/driver/replay_cache.h"
#include "kernels/cuda/driver/stream.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/ops/op.h"

namespace halfpipe::cuda {

class GemmPlan;
class StackedProduct;

// The measured seconds of a class of product; see EnqueueFasterRoute().
struct RouteTimes {
  double with_kernel = 0;
  double without_kernel = 0;

  // With the overhead of a cache's entry.
  static int64_t bytes() { return 256; }
};

// Thread-safe. Each GpuCopy shares ownership of it, so it may outlive its Device.
class Gpu {
 public:
  static absl::StatusOr<std::shared_ptr<Gpu>> Open(const Driver& driver, int ordinal,
                                                   std::shared_ptr<Compiler> compiler,
                                                   const Tuning& tuning);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  Context& context() const { return *context_; }
  const Properties& properties() const { return context_->properties(); }
  const Tuning& tuning() const { return tuning_; }
  FastPaths fast_paths() const {
    return FastPaths::Of(properties().architecture).Without(tuning_.switched_off);
  }
  OnceCache<GemmPlan>& gemm_plans() { return gemm_plans_; }
  cublasLtHandle_t cublas() const { return cublas_; }
  OnceCache<RouteTimes>& route_times() { return route_times_; }
  OnceCache<StackedProduct>& stacked_products() { return stacked_products_; }
  CopyCache& copies() { return copies_; }
  const CopyCache& copies() const { return copies_; }
  ReplayCache& replays() { return *replays_; }
  // Leaves out the idle replays, whose memory is free for the asking.
  int64_t used_bytes() const;

  // Lends a stream to `work`, and then waits for all that it queued, even if it failed. With
  // `graphs`, the launches are replayed from there where they can be.
  absl::Status WithStream(absl::FunctionRef<absl::Status(Stream&)> work,
                          GraphCache* graphs = nullptr);

  // Compiles and loads the kernel in the background, so that KernelFor(source) will not block.
  // Returns null if it is already loaded.
  std::shared_ptr<const KernelLoader::Request> StartLoading(const std::string& source);
  absl::StatusOr<std::shared_ptr<const Kernel>> KernelFor(const std::string& source);
  bool HasCompiled(const std::string& source) const;
  // The device address of RoundedTable(function, dtype). The first call uploads it on `stream`.
  absl::StatusOr<Word> Table(Op function, DType dtype, Stream& stream);

 private:
  Gpu(std::shared_ptr<Compiler> compiler, const Tuning& tuning);

  // Blocks until a stream is idle.
  std::unique_ptr<Stream> TakeStream();
  void ReturnStream(std::unique_ptr<Stream> stream);

  const std::shared_ptr<Compiler> compiler_;
  Tuning tuning_;
  CopyCache copies_;
  OnceCache<RouteTimes> route_times_{4 * kMiB};
  OnceCache<StackedProduct> stacked_products_{4 * kMiB};  // about a thousand shapes
  // The members after this one need the context, so they must be destroyed before it.
  std::unique_ptr<Context> context_;
  cublasLtHandle_t cublas_ = nullptr;
  OnceCache<GemmPlan> gemm_plans_{kMiB};  // about a thousand shapes
  OnceCache<Kernel> kernels_;
  OnceCache<DeviceMemory> tables_;
  std::unique_ptr<ReplayCache> replays_;

  Mutex mutex_;
  CondVar stream_returned_;
  std::vector<std::unique_ptr<Stream>> idle_streams_ ABSL_GUARDED_BY(mutex_);
  // Declared last, because its threads use the members above and must stop first.
  KernelLoader loader_;
};

// A Storage, or a buffer that is held whole, in a GPU's memory.
class GpuCopy final : public CachedCopy {
 public:
  GpuCopy(std::shared_ptr<Gpu> gpu, DeviceMemory memory)
      : gpu_(std::move(gpu)), memory_(std::move(memory)) {}

  Word address() const { return memory_.address(); }
  int64_t bytes() const { return memory_.bytes(); }
  absl::Status Download(std::byte* to, int64_t bytes) const override;

 private:
  const std::shared_ptr<Gpu> gpu_;
  const DeviceMemory memory_;
};

// Copies a tensor from `address` to the host, and waits for it. No work on that memory may still be
// queued.
absl::StatusOr<Tensor> DownloadTensor(Gpu& gpu, Word address, const TensorType& type);

}  // namespace halfpipe::cuda
