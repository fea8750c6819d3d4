// Convolution and pooling, which slide a window over images. The index space is always [images,
// channels, height, width] of the result, and the tape is the epilogue: it gets each f32 result
// through kReceive.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/compiler/graph/sliding_window.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

// What the two kinds have in common.
struct SlidingStep {
  // Planes in memory, in any float type. The access addresses the first element of the first one.
  struct Planes {
    int access = 0;
    // The channels that the index space does not select, and then the height and the width.
    std::array<BufferAxis, 3> axes;

    friend bool operator==(const Planes&, const Planes&) = default;
  };

  SlidingWindow window;
  Planes input;
  // Those of the index space.
  std::array<int64_t, 4> shape = {};
  int row_rank = 0;

  const ProductStep* product() const { return nullptr; }
  // Splits the axes that MergeAxes() joined. A kernel may join them again in a nest of its own.
  void RestoreAxes(LoopNest& nest) const;
  void ForEachSize(SizeVisitor visit);
  int64_t heap_bytes() const { return 0; }
  void Verify(const LoopNest& nest) const;

  friend bool operator==(const SlidingStep&, const SlidingStep&) = default;
};

// A row of the step is a whole image of the result. The input's access moves only along the images,
// and its `axes` have all the input channels. Taps outside the image read zeros.
struct ConvStep : SlidingStep {
  // The access moves only along the result's channels, and `axes` has one group's input channels.
  Planes weights;
  int64_t groups = 1;

  // The length of each sum.
  int64_t depth() const { return weights.axes[0].size * window.taps(); }

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const;
  bool NeedsWhole(int access) const { return access == weights.access; }
  // Steps are called by their own type, never through the base. This adds the weights' sizes.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void ForEachSize(SizeVisitor visit);
  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const;
  double FlopsPerElement(const LoopNest& /*nest*/) const {
    return 2.0 * static_cast<double>(depth());
  }

  friend bool operator==(const ConvStep&, const ConvStep&) = default;
};

// A row of the step is one plane of the result. The input's access moves along the images and the
// channels, so its `axes` have one channel. Taps outside the image are left out, and every window
// has a tap inside. There is no dilation.
struct PoolStep : SlidingStep {
  Op op = Op::kMaximum;  // or kAdd

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const;
  bool NeedsWhole(int /*access*/) const { return false; }
  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const;
  double FlopsPerElement(const LoopNest& /*nest*/) const {
    return static_cast<double>(window.taps());
  }

  friend bool operator==(const PoolStep&, const PoolStep&) = default;
};

}  // namespace halfpipe
