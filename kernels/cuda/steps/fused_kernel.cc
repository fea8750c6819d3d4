#include "kernels/cuda/steps/fused_kernel.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {
namespace {

// The size of a kernel::FusedArguments.
int64_t ParameterBytes(int64_t own_bytes, const TapeKernel& tape) {
  return RoundUp(own_bytes + kBytes<kernel::Header> + tape.words * kBytes<Word>,
                 kernel::kFusedAlignment);
}

}  // namespace

std::optional<FusedKernel> FusedKernel::Make(const StepContext& context, const KernelBody& body,
                                             int64_t own_bytes) {
  TapeKernel tape =
      MakeFusedKernel(body, StoringYields(context.nest),
                      static_cast<int>(context.nest.shape.size()), ConcatsOf(context));
  if (body.siblings * ParameterBytes(own_bytes, tape) > kernel::kMaxParameterBytes)
    return std::nullopt;
  return FusedKernel(context.nest, std::move(tape));
}

absl::Status FusedKernel::Launch(const LaunchContext& launch, const Grid& grid,
                                 std::span<const std::byte> own, const Box& chunk,
                                 std::span<const View> views, const View& yielded) const {
  std::vector<std::byte> parameter;
  HP_RETURN_IF_ERROR(AddArguments(launch, own, chunk, views, yielded, parameter));
  return Launch(launch, grid, parameter);
}

absl::Status FusedKernel::AddArguments(const LaunchContext& launch, std::span<const std::byte> own,
                                       const Box& chunk, std::span<const View> views,
                                       const View& yielded,
                                       std::vector<std::byte>& parameter) const {
  HP_DCHECK(own.size() % sizeof(Word) == 0);
  HP_ASSIGN_OR_RETURN(const std::vector<Word> words,
                      PackWords(launch, kernel_, chunk.shape,
                                TapeViews(*nest_, chunk, views, {}, yielded), nest_->constants));
  const kernel::Header header = {.fault = launch.fault};
  const int64_t bytes = ParameterBytes(std::ssize(own), kernel_);
  parameter.resize(parameter.size() + bytes);
  auto end = parameter.end() - bytes;
  for (const auto part : {own, BytesOf(header), std::as_bytes(std::span(words))}) {
    end = std::ranges::copy(part, end).out;
  }
  return absl::OkStatus();
}

absl::Status FusedKernel::Launch(const LaunchContext& launch, const Grid& grid,
                                 std::span<const std::byte> parameter) const {
  HP_ASSIGN_OR_RETURN(auto loaded, launch.gpu.KernelFor(kernel_.source));
  return launch.stream.Launch(std::move(loaded), grid, parameter);
}

}  // namespace halfpipe::cuda
