// Gives the inner loops their filters, as interleaved groups of f32.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cpu/conv/convolution.h"
#include "kernels/simd/conv/window_product.h"

namespace halfpipe::cpu {

// The filters that the widest microkernel covers, in whole groups.
int64_t FilterPanel();

// Some taps of some consecutive filters.
class FilterBlock {
 public:
  FilterBlock(const Convolution& conv, IndexRange filters, const Taps& taps);

  static int64_t PackedFloats(int64_t filters, int64_t depth);

  // Sets the filters and the depth of `product`. A resident f32 weight that is stored interleaved
  // is read in place, and any other is packed into `scratch`.
  void Load(float* scratch, simd::WindowProduct& product) const;
  // Where they are stored. Empty unless the taps of a filter are consecutive.
  simd::MemoryRuns Memory() const;

 private:
  PlaneStack first_;
  int64_t count_;
  Taps taps_;
  // As [depth, filters], if one stride steps through the depth.
  std::optional<simd::Matrix> matrix_;
};

}  // namespace halfpipe::cpu
