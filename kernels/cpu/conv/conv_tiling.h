// How a convolution is cut into chains and tiles, what its lanes hold, and how long it takes.
#pragma once

#include <array>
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

  // A sum runs over channels, then rows, then columns. A chain is as many whole channels as fit
  // kChainDepth, or else whole rows, and the chains' sums are added in order. So the bits depend
  // only on the shape of a filter.
  int64_t chain_count() const { return chains_.size(); }
  Taps ChainAt(int64_t index) const;

  // The axes are those of a ConvTile.
  Boxes<5> Cut(int64_t images, int workers) const;

 private:
  using Sizes = std::array<int64_t, 5>;

  // Work is counted in multiply-adds at the microkernel's best rate.
  double WorkPerSum(ConvLanes lanes) const;
  double WorkOf(const Sizes& tile) const;
  int64_t PatchFloats(const Sizes& tile) const;
  Sizes LargestTile() const;
  // Returns false if the tile should stay as it is.
  bool Halve(Sizes& tile, bool leaves_workers_idle) const;

  ConvShape shape_;
  Boxes<3> chains_;
  double tape_work_;
  ConvLanes lanes_;
  double work_per_sum_;
  Sizes largest_;
};

}  // namespace halfpipe::cpu
