// A batch of matrix products over the index space [batch..., M, N]. The tape is the epilogue: it
// gets each f32 sum through kReceive.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct ProductStep {
  // The elements of an operand that are in one buffer. Each may have its own float type.
  struct Part {
    // Addresses the element at k = `depth_begin`.
    int access = 0;
    int64_t depth_stride = 0;  // along K, in elements
    int64_t depth_begin = 0;
    int64_t depth_end = 0;

    friend bool operator==(const Part&, const Part&) = default;
  };
  // An operand has one part unless it is a concat. The parts of a concat are in order, and divide
  // either K, or an axis of the index space by the windows of their accesses.
  using Factor = std::vector<Part>;

  Factor left;        // its accesses have stride 0 along N
  Factor right;       // its accesses have stride 0 along M
  int64_t depth = 1;  // K

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const;
  bool NeedsWhole(int access) const;
  const ProductStep* product() const { return this; }
  // MergeAxes() drops an M axis of size 1, and a batch axis would then be taken for M. This puts
  // the M axis back.
  void RestoreAxes(LoopNest& nest) const;
  void ForEachSize(SizeVisitor visit);
  int64_t heap_bytes() const;

  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const;
  double FlopsPerElement(const LoopNest& /*nest*/) const {
    return 2.0 * static_cast<double>(depth);
  }
  void Verify(const LoopNest& nest) const;

  friend bool operator==(const ProductStep&, const ProductStep&) = default;
};

}  // namespace halfpipe
