#include "kernels/cuda/driver/gpu.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/ops/rounded_table.h"

namespace halfpipe::cuda {

Gpu::Gpu(std::shared_ptr<Compiler> compiler, const Tuning& tuning)
    : compiler_(std::move(compiler)),
      tuning_(tuning),
      kernels_(tuning.kernel_cache_bytes),
      tables_(std::numeric_limits<int64_t>::max()),
      loader_(tuning.compile_threads,
              [this](const std::string& source) { return KernelFor(source).status(); }) {}

absl::StatusOr<std::shared_ptr<Gpu>> Gpu::Open(const Driver& driver, int ordinal,
                                               std::shared_ptr<Compiler> compiler,
                                               const Tuning& tuning) {
  std::shared_ptr<Gpu> gpu(new Gpu(std::move(compiler), tuning));
  HP_ASSIGN_OR_RETURN(gpu->context_, Context::Open(driver, ordinal, [&self = *gpu] {
                        return self.replays_->DropOldest() || self.copies_.DropOldest();
                      }));
  const int64_t memory_bytes = gpu->properties().memory_limit_bytes;
  gpu->replays_ = std::make_unique<ReplayCache>(*gpu->context_,
                                                std::min(tuning.replay_bytes, memory_bytes / 16));
  gpu->tuning_.band_scratch_bytes = std::min(tuning.band_scratch_bytes, DivideUp(memory_bytes, 32));
  if (tuning.chunk_elements == 0) {
    // Bounds the scratch, but leaves a chunk of a product large enough to occupy every
    // multiprocessor. The operands pass through L2 as well, so a chunk may not stay there.
    const uint64_t floats = gpu->properties().l2_bytes / sizeof(float) * 2 / 3;
    gpu->tuning_.chunk_elements =
        std::clamp(static_cast<int64_t>(std::bit_floor(floats)), 2 * kMiB, 8 * kMiB);
  }

  const Context::Scope scope(*gpu->context_);
  HP_RETURN_IF_ERROR(ToStatus(driver, driver.cublasLtCreate(&gpu->cublas_), "starting cuBLASLt"));
  // One stream more than there are workers, so that downloading a stored result never waits for a
  // job's band.
  for (int i = 0; i < tuning.streams + 1; ++i) {
    HP_ASSIGN_OR_RETURN(auto stream, Stream::Create(*gpu->context_, tuning.staging_bytes,
                                                    tuning.packed_bytes, tuning.poll_time));
    gpu->ReturnStream(std::move(stream));
  }
  return gpu;
}

Gpu::~Gpu() {
  if (cublas_ == nullptr) return;
  const Context::Scope scope(*context_);
  context_->driver().cublasLtDestroy(cublas_);
}

std::unique_ptr<Stream> Gpu::TakeStream() {
  const MutexLock lock(mutex_);
  while (idle_streams_.empty()) stream_returned_.Wait(mutex_);
  std::unique_ptr<Stream> stream = std::move(idle_streams_.back());
  idle_streams_.pop_back();
  return stream;
}

void Gpu::ReturnStream(std::unique_ptr<Stream> stream) {
  const MutexLock lock(mutex_);
  idle_streams_.push_back(std::move(stream));
  stream_returned_.NotifyOne();
}

int64_t Gpu::used_bytes() const {
  // The two counts are not read at one instant.
  return std::max<int64_t>(context_->used_bytes() - replays_->block_bytes(), 0);
}

absl::Status Gpu::WithStream(absl::FunctionRef<absl::Status(Stream&)> work, GraphCache* graphs) {
  HP_RETURN_IF_ERROR(context_->health());
  std::unique_ptr<Stream> stream = TakeStream();
  const absl::Cleanup give_back = [&] { ReturnStream(std::move(stream)); };

  const Context::Scope scope(*context_);
  stream->UseGraphs(graphs);
  absl::Status status = work(*stream);
  status.Update(stream->Finish());
  // A lost GPU takes precedence: it explains any other failure, and makes a success unreliable.
  HP_RETURN_IF_ERROR(context_->health());
  return status;
}

std::shared_ptr<const KernelLoader::Request> Gpu::StartLoading(const std::string& source) {
  return kernels_.TouchIfMade(source) ? nullptr : loader_.Start(source);
}

absl::StatusOr<std::shared_ptr<const Kernel>> Gpu::KernelFor(const std::string& source) {
  return kernels_.GetOrMake(source, [&]() -> OnceCache<Kernel>::Result {
    HP_ASSIGN_OR_RETURN(auto cubin, compiler_->Compile(source, properties().architecture));
    return Kernel::Load(*context_, std::move(cubin));
  });
}

bool Gpu::HasCompiled(const std::string& source) const {
  return kernels_.Contains(source) || compiler_->HasCompiled(source, properties().architecture);
}

absl::StatusOr<Word> Gpu::Table(Op function, DType dtype, Stream& stream) {
  const auto upload = [&]() -> OnceCache<DeviceMemory>::Result {
    constexpr int64_t kBytes = kRoundedTableEntries * sizeof(uint16_t);
    HP_ASSIGN_OR_RETURN(DeviceMemory memory, context_->Allocate(kBytes));
    const absl::Status queued =
        stream.Upload(memory.address(), RoundedTable(function, dtype), kBytes);
    // Wait even after a failure. Other streams will read the table, or else it is about to be
    // freed.
    HP_RETURN_IF_ERROR(stream.Wait());
    HP_RETURN_IF_ERROR(queued);
    return std::make_shared<const DeviceMemory>(std::move(memory));
  };
  HP_ASSIGN_OR_RETURN(
      const auto table,
      tables_.GetOrMake(absl::StrCat(InfoOf(function).id, " ", DTypeName(dtype)), upload));
  return table->address();
}

absl::Status GpuCopy::Download(std::byte* to, int64_t bytes) const {
  absl::Status status =
      gpu_->WithStream([&](Stream& stream) { return stream.Download(to, address(), bytes); });
  if (!absl::IsUnavailable(status)) return status;
  return absl::DataLossError(absl::StrCat("its only copy was on a GPU, and ", status.message()));
}

absl::StatusOr<Tensor> DownloadTensor(Gpu& gpu, Word address, const TensorType& type) {
  HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(type));
  HP_RETURN_IF_ERROR(gpu.WithStream([&](Stream& stream) {
    return stream.Download(tensor.mutable_data(), address, tensor.bytes());
  }));
  return tensor;
}

}  // namespace halfpipe::cuda
