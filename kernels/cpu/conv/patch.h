// The part of the input that a tile's windows cover, widened to f32 and with its padding, so that
// the inner loops need no bounds checks. Windows that overlap share their elements.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/conv/convolution.h"
#include "kernels/simd/conv/prefetch_queue.h"

namespace halfpipe::cpu {

// Extends `count` offsets to `times` as many. Each repeat is `step` further than the one before.
void RepeatOffsets(int32_t* offsets, int64_t count, int64_t times, int64_t step);

// How a patch samples one axis of the input. A phase holds every `step`-th position. With a step of
// 1 there is one phase, a plain copy. With the stride as the step, neighbouring windows are
// neighbours in memory, and each tap reads the phase that has its positions.
struct PatchAxis {
  int64_t origin = 0;  // the input position of the first window's first tap
  int64_t dilation = 1;
  int64_t step = 1;
  int64_t phases = 1;  // phase p starts where tap p does
  int64_t length = 1;  // of a phase
  int64_t window_pitch = 1;

  int64_t PositionOf(int64_t phase, int64_t sample) const {
    return origin + phase * dilation + sample * step;
  }
  // Tap t reads phase `t % phases`, this far into it.
  int64_t ShiftOf(int64_t tap) const { return tap / phases * phases * dilation / step; }
};

// Rows of windows that start at consecutive floats. The rows are Patch::row_pitch() apart.
struct WindowRows {
  int64_t count = 1;
  int64_t windows = 1;
};

// It is laid out as [images, channels, row phases, column phases, rows, columns], and is never
// larger than the tile's windows would be if unfolded.
class Patch {
 public:
  // With ConvLanes::kPixels, the windows of an image start at consecutive floats, but for a gap
  // after each row.
  Patch(const ConvShape& shape, const ConvTile& tile, const Taps& taps, ConvLanes lanes);

  const ConvTile& tile() const { return tile_; }
  const Taps& taps() const { return taps_; }
  const PatchAxis& axis(int index) const { return axes_[index]; }
  int64_t channel_pitch() const { return channel_pitch_; }
  int64_t row_pitch() const { return axes_[1].length; }
  int64_t group_pitch() const { return taps_.channels.count * channel_pitch_; }
  int64_t floats() const { return tile_.images.count * tile_.groups.count * group_pitch(); }

  // For ConvLanes::kPixels: the tile's rows, or one row that spans them all and their gaps,
  // whichever takes fewer vectors.
  WindowRows Rows() const;

  void Fill(const Convolution& conv, float* to) const;
  // Queues the input that Fill() reads, if that is in runs along the rows or the channels.
  void Prefetch(const Convolution& conv, simd::PrefetchQueue& ahead) const;
  // The offset of each tap of the first `channels` from the start of its window, in the order of
  // summation.
  void ListTaps(int64_t channels, int32_t* offsets) const;
  // The start of a window in the first group. The arguments count from the tile's corner.
  int32_t StartOf(int64_t image, int64_t row, int64_t column) const {
    return static_cast<int32_t>(image * tile_.groups.count * group_pitch() +
                                row * axes_[0].window_pitch * row_pitch() +
                                column * axes_[1].window_pitch);
  }

 private:
  int64_t plane_floats() const { return axes_[0].length * axes_[1].length; }
  // A patch of several groups has all their channels, so they are consecutive.
  int64_t FirstChannelIn(const ConvShape& shape) const {
    return tile_.groups.first * shape.channels + taps_.channels.first;
  }
  void CopyPhases(const PlaneStack& image, std::array<int64_t, 2> sizes, int64_t channels,
                  float* to) const;

  ConvTile tile_;
  Taps taps_;
  std::array<PatchAxis, 2> axes_;
  int64_t channel_pitch_;
};

}  // namespace halfpipe::cpu
