// How a convolution is cut into chains and tiles, what its lanes hold, and how long it takes.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cpu/conv/convolution.h"

namespace halfpipe::cpu {

class ConvTiling {
 public:
  // A pass sums at most this many chains, which bounds a tile's time.
  static constexpr int64_t kChainsPerPass = 16;

  // `tape_seconds` is the epilogue's time for one element.
  ConvTiling(const ConvShape& shape, double tape_seconds, std::optional<ConvLanes> lanes);

  ConvLanes lanes() const { return lanes_; }
  double SecondsPerImage() const;
  // Fewer images at a time leave the weights too little work for the time it takes to fetch them.
  int64_t good_images() const;

  // A sum runs over channels, then rows, then columns. It is cut evenly into chains of at most
  // kChainDepth taps, between channels or else between rows, and the chains' sums are added in
  // order. So the bits depend only on the shape of a filter.
  int64_t chain_count() const { return chains_.size(); }
  Taps ChainAt(int64_t index) const;

  // The axes are those of a ConvTile.
  Boxes<5> Cut(int64_t images, int workers) const;

 private:
  // Work is counted in multiply-adds at the microkernel's best rate.
  double WorkPerSum(ConvLanes lanes) const;
  double WorkOf(const ConvTile& tile) const;
  int64_t PatchFloats(const ConvTile& tile) const;
  // With one group, and at most one panel of filters.
  ConvTile MostPixels() const;
  void ShareAmong(int workers, Boxes<5>& tiles) const;

  ConvShape shape_;
  Boxes<3> chains_;
  double tape_work_;
  ConvLanes lanes_;
  double work_per_sum_;
  ConvTile most_pixels_;
};

}  // namespace halfpipe::cpu
