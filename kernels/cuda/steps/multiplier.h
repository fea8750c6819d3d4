// Products of views with any strides, batches and float types, brought into cuBLASLt's forms.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// A view over [batch..., M, N].
struct Matrices {
  View view;
  DType dtype = DType::kF32;
  int64_t depth_stride = 0;  // of an operand, along K
};

// The type in which cuBLASLt multiplies. It needs both operands to have one type, and sm_80 for
// bf16; otherwise they are widened to f32.
DType MultipliedType(DType left, DType right, int architecture);

// Queues the product for one box of a step. An operand whose type or strides cuBLASLt cannot take
// is staged: copied to dense scratch, a chunk at a time.
class Multiplier {
 public:
  // With `conservative`, both operands are copied into aligned f32, for which cuBLASLt has an
  // algorithm on every GPU.
  Multiplier(const LaunchContext& launch, const Shape& shape, int64_t depth, Matrices left,
             Matrices right, bool conservative);

  // Whether cuBLASLt can write the result directly to `target`, with no epilogue kernel.
  bool CanWrite(const Matrices& target) const;
  // The largest chunk to multiply at once, if it may have `elements` elements.
  Shape ChunkLimit(int64_t elements) const;
  // `target` has the chunk's first element at index 0. It is either dense f32, or part of a target
  // that CanWrite() accepts.
  absl::Status Multiply(const Box& chunk, const Matrices& target) const;

 private:
  struct Operand {
    Matrices matrices;
    int axis = 0;  // M or N
    bool staged = false;
  };

  bool NeedsStaging(const Operand& operand) const;
  // The operand for one chunk and one slice of K, in `copy` if it is staged.
  absl::StatusOr<Matrices> Slice(const Operand& operand, const Box& chunk, int64_t first,
                                 int64_t depth, DeviceMemory& copy) const;

  const LaunchContext& launch_;
  const Shape shape_;
  const int64_t depth_;
  const int64_t slice_depth_;
  const bool conservative_;
  const DType dtype_;
  Operand left_;
  Operand right_;
};

}  // namespace halfpipe::cuda
