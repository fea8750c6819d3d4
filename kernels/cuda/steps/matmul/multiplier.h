// Products of views with any strides, batches and types, brought into cuBLASLt's forms.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// A view over [batch..., M, N].
struct Matrices {
  View view;
  DType dtype = DType::kF32;
  int64_t depth_stride = 0;  // of an operand, along K
};

// The narrowest float type that holds the values of two operands. Bytes are exact in any, so they
// follow the other operand; the result is a byte type only if both are, and then stands for any.
DType CommonFactorType(DType left, DType right);

// The type in which cuBLASLt multiplies: that one, made a float. It needs sm_80 for bf16.
DType MultipliedType(DType left, DType right, int architecture);

// The largest chunk of a product's result that has at most about `elements` elements. It is near
// square, so that its operands are small too.
Shape ProductChunkLimit(const Shape& shape, int64_t elements);

// The elements of an operand that are in one buffer: those that a part of the result needs, for a
// range of K.
struct OperandPart {
  // Has the whole box's first element at index 0, and starts at depth `depth_begin`.
  Matrices matrices;
  Box box;
  int64_t depth_begin = 0;
  int64_t depth_end = 0;
};

// Queues the product for one box of a step. An operand whose type or strides cuBLASLt cannot take
// is staged: copied to dense scratch, a chunk at a time.
class Multiplier {
 public:
  // With `conservative`, both operands are copied into aligned f32, for which cuBLASLt has an
  // algorithm on every GPU.
  Multiplier(const LaunchContext& launch, const Shape& shape, int64_t depth, Matrices left,
             Matrices right, bool conservative);
  // For concats. Each list covers the box and K once, and is in the order of K.
  Multiplier(const LaunchContext& launch, const Shape& shape, std::span<const OperandPart> left,
             std::span<const OperandPart> right, bool conservative);
  Multiplier(const Multiplier&);
  ~Multiplier();

  // Whether cuBLASLt can write the result directly to `target`, with no epilogue kernel.
  bool CanWrite(const Matrices& target) const;
  // The largest chunk to multiply at once, if it may have `elements` elements.
  Shape ChunkLimit(int64_t elements) const;
  // `target` has the chunk's first element at index 0. It is either dense f32, or part of a target
  // that CanWrite() accepts.
  absl::Status Multiply(const Box& chunk, const Matrices& target) const;

 private:
  // The product of one part of each operand, where the two meet.
  class Piece;

  const Shape shape_;
  std::vector<Piece> pieces_;
};

}  // namespace halfpipe::cuda
