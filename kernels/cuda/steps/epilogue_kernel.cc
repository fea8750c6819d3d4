#include "kernels/cuda/steps/epilogue_kernel.h"

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {

EpilogueKernel::EpilogueKernel(const StepContext& context, const KernelBody& body,
                               int64_t own_bytes)
    : fused_(FusedKernel::Make(context, body, own_bytes)) {
  if (fused_) return;
  tape_.emplace(context);
  passing_on_ = {.shape = context.nest.shape,
                 .tape = {{.kind = Instruction::Kind::kReceive},
                          {.kind = Instruction::Kind::kYield, .operands = {0, -1, -1}}}};
  fused_ = FusedKernel::Make({context.buffers, passing_on_}, body, own_bytes);
}

std::vector<const std::string*> EpilogueKernel::sources() const {
  if (tape_) return {&tape_->source(), &fused_->source()};
  return {&fused_->source()};
}

int64_t EpilogueKernel::heap_bytes() const {
  return fused_->heap_bytes() + (tape_ ? tape_->heap_bytes() + HeapBytes(passing_on_) : 0);
}

absl::Status EpilogueKernel::Launch(const LaunchContext& launch, const Grid& grid,
                                    std::span<const std::byte> own, const Box& chunk,
                                    std::span<const View> views) const {
  if (!tape_) return fused_->Launch(launch, grid, own, chunk, views);
  HP_ASSIGN_OR_RETURN(const ScratchArray values,
                      ScratchArray::Make(launch, DType::kF32, chunk.shape));
  HP_RETURN_IF_ERROR(fused_->Launch(launch, grid, own, chunk, {}, values.view));
  return tape_->Launch(launch, chunk, views, values.view);
}

}  // namespace halfpipe::cuda
