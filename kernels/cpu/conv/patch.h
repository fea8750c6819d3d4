// The part of the input that a tile's windows cover, widened to f32 and with its padding, so that
// the inner loops need no bounds checks. Windows that overlap share their elements.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/conv/convolution.h"

namespace halfpipe::cpu {

// Copies the first planes of `from`'s first item to f32, in whichever order has the longer runs.
void WidenPlanes(const PlaneStack& from, int64_t channels, int64_t rows, int64_t columns, float* to,
                 int64_t channel_pitch, int64_t row_pitch);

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

// It is laid out as [images, channels, row phases, column phases, rows, columns], and is never
// larger than the tile's windows would be if unfolded.
class Patch {
 public:
  // With ConvLanes::kPixels, the windows of an image start at consecutive floats, but for a gap
  // after each row.
  Patch(const ConvShape& shape, const ConvTile& tile, const Taps& taps, ConvLanes lanes);

  int64_t row_pitch() const { return axes_[1].length; }
  int64_t group_pitch() const { return taps_.channels.count * channel_pitch_; }
  int64_t floats() const { return tile_.images.count * tile_.groups.count * group_pitch(); }

  void Fill(const Convolution& conv, float* to) const;
  // The offset of each tap from the start of its window, in the order of summation.
  void ListTaps(int32_t* offsets) const;
  // The start of each pixel's window in the first group.
  void ListWindows(int32_t* starts) const;

 private:
  int64_t plane_floats() const { return axes_[0].length * axes_[1].length; }
  void CopyPhases(const PlaneStack& image, std::array<int64_t, 2> sizes, int64_t channels,
                  float* to) const;

  ConvTile tile_;
  Taps taps_;
  std::array<PatchAxis, 2> axes_;
  int64_t channel_pitch_;
};

}  // namespace halfpipe::cpu
