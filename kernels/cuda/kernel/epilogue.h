// A step's tape, as the last part of the kernel that computes what the tape receives.
#pragma once

#include "kernels/cuda/kernel/lanes.h"

namespace halfpipe::kernel {

// `Tape` is generated. It has the constants kRank, kWidth and kSiblings, and a function Run().
template <typename Tape>
class Epilogue {
 public:
  static constexpr int kRank = Tape::kRank;

  HP_DEVICE Epilogue(const Header& header, const Word* words) : header_(header), words_(words) {}

  // The number of this block among those of its step, and their count. Steps that share a launch
  // take its blocks in turn.
  static HP_DEVICE unsigned Block() {
    return static_cast<unsigned>(BlockInGrid()) / Tape::kSiblings;
  }
  static HP_DEVICE unsigned Blocks() {
    return static_cast<unsigned>(BlockCount()) / Tape::kSiblings;
  }

  // The sizes of the index space.
  HP_DEVICE const Word* sizes() const { return words_; }

  // Runs the tape on one group, whose count is at least 1. Each call inlines the whole tape.
  HP_DEVICE void operator()(const Spot<kRank, kGroup>& at, Lanes<float, kGroup> received) const {
    if constexpr (Tape::kWidth == kGroup) {
      Tape::Run(header_, words_, at, received);
    } else {
      Spot<kRank, 1> one;
      HP_UNROLL
      for (int axis = 0; axis < kRank; ++axis) one.index[axis] = at.index[axis];
      one.count = 1;
      HP_NO_UNROLL
      for (int i = 0; i < at.count; ++i, ++one.index[kRank - 1]) {
        Tape::Run(header_, words_, one, {{received.lane[0]}});
        // Shifts the lanes down, since indexing them by `i` would move them to local memory.
        HP_UNROLL
        for (int lane = 1; lane < kGroup; ++lane) received.lane[lane - 1] = received.lane[lane];
      }
    }
  }

 private:
  const Header& header_;
  const Word* words_;
};

}  // namespace halfpipe::kernel
