// Queues a tape's kernel over a rectangle of its index space.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/gpu.h"

namespace halfpipe::cuda {

// Where a band's launches go.
struct LaunchContext {
  Gpu& gpu;
  Stream& stream;
  // The device address of a kernel::Fault, if the stage has a gather.
  Word fault = 0;
};

// An Access whose buffer has an address. Strides count elements.
struct View {
  // The address of the element at index 0, or for an iota its position.
  Word origin = 0;
  int64_t element_bytes = 1;
  Shape strides;
  BufferAxis gathered;
  // For a part of a concat that a tape loads: Window::end.
  int64_t window_end = 0;

  // The view whose index 0 is this one's `start`.
  View From(const Shape& start) const;
};

std::vector<View> ViewsFrom(std::span<const View> views, const Shape& start);
View DenseView(Word origin, DType dtype, const Shape& shape);

// Cuts an index space into boxes of at most `limit` along each axis, in row-major order.
absl::Status ForEachChunk(const Shape& shape, const Shape& limit,
                          absl::FunctionRef<absl::Status(const Box&)> visit);
// A `limit` for ForEachChunk() that leaves the axes from `end` on whole, and takes at most `count`
// indices, but at least one, from the axes before.
Shape LimitLeadingAxes(Shape shape, int end, int64_t count);

// The grid size for a kernel with a grid-stride loop over `items`.
int64_t BlocksToCover(int64_t items);

// The words of a launch, as kernel/abi.h lists them. The tape's arguments index `views` and
// `constants`.
absl::StatusOr<std::vector<Word>> PackWords(const LaunchContext& launch, const TapeKernel& tape,
                                            const Shape& shape, std::span<const View> views,
                                            std::span<const Scalar> constants);

absl::Status LaunchTape(const LaunchContext& launch, const TapeKernel& tape, const Shape& shape,
                        std::span<const View> views, std::span<const Scalar> constants = {});

}  // namespace halfpipe::cuda
