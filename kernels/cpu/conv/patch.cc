#include "kernels/cpu/conv/patch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/conv/widen_planes.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

PatchAxis AxisFor(const SlidingWindow& window, int axis, IndexRange windows, IndexRange taps,
                  ConvLanes lanes) {
  const int64_t stride = window.stride[axis];
  const int64_t dilation = window.dilation[axis];
  const auto sampled = [&](int64_t step, int64_t phases) {
    PatchAxis result{
        .origin = windows.first * stride + taps.first * dilation - window.padding[axis],
        .dilation = dilation,
        .step = step,
        .phases = std::min(phases, taps.count),
        .window_pitch = stride / step};
    result.length = (windows.count - 1) * result.window_pitch + result.ShiftOf(taps.count - 1) + 1;
    return result;
  };
  const auto size = [](const PatchAxis& each) { return each.phases * each.length; };
  // Taps that are dilated far apart share no positions, and then each gets a phase of its own.
  PatchAxis best = sampled(stride, stride / std::gcd(stride, dilation));
  if (const PatchAxis apart = sampled(stride, taps.count); size(apart) < size(best)) best = apart;
  const PatchAxis plain = sampled(1, 1);
  return lanes == ConvLanes::kFilters && size(plain) <= size(best) ? plain : best;
}

// The samples of a phase that lie inside an input of `size` positions.
IndexRange InsideOf(const PatchAxis& axis, int64_t phase, int64_t size) {
  const int64_t start = axis.PositionOf(phase, 0);
  const auto samples_before = [&](int64_t position) {
    return std::min(DivideUp(std::max<int64_t>(position - start, 0), axis.step), axis.length);
  };
  return {samples_before(0), samples_before(size) - samples_before(0)};
}

bool IsChannelsLast(const PlaneStack& planes) {
  return planes.channel_stride == 1 && planes.plane.column_stride != 1;
}

}  // namespace

// It doubles what it has, so that the loops are long enough to vectorize.
void RepeatOffsets(int32_t* offsets, int64_t count, int64_t times, int64_t step) {
  for (int64_t done = 1; done < times; done *= 2) {
    const auto shift = static_cast<int32_t>(done * step);
    std::transform(offsets, offsets + std::min(done, times - done) * count, offsets + done * count,
                   [shift](int32_t offset) { return offset + shift; });
  }
}

Patch::Patch(const ConvShape& shape, const ConvTile& tile, const Taps& taps, ConvLanes lanes)
    : tile_(tile),
      taps_(taps),
      axes_{AxisFor(shape.window, 0, tile.rows, taps.rows, lanes),
            AxisFor(shape.window, 1, tile.columns, taps.columns, lanes)},
      channel_pitch_(axes_[0].phases * axes_[1].phases * plane_floats()) {
  constexpr int64_t kLeastPaddedFloats = 64;
  if (channel_pitch_ >= kLeastPaddedFloats) channel_pitch_ = OddLinesOf(channel_pitch_);
}

WindowRows Patch::Rows() const {
  const int64_t rows = tile_.rows.count;
  const int64_t columns = tile_.columns.count;
  const simd::Microkernels& micro = simd::BestMicrokernels();
  const bool keeps_rows = columns >= micro.max_vectors * micro.lanes && columns < row_pitch() &&
                          RoundUp(columns, micro.lanes) <= row_pitch();
  return keeps_rows ? WindowRows{rows, columns} : WindowRows{1, (rows - 1) * row_pitch() + columns};
}

// It goes a few channels at a time, so that their zeros are still in L1 when they are overwritten.
void Patch::Fill(const Convolution& conv, float* to) const {
  constexpr int64_t kFloatsAtOnce = 4096;
  const auto has_padding = [&](int axis) {
    const PatchAxis& each = axes_[axis];
    return InsideOf(each, 0, conv.input[axis]).count < each.length ||
           InsideOf(each, each.phases - 1, conv.input[axis]).count < each.length;
  };
  const bool is_padded = has_padding(0) || has_padding(1);
  const int64_t channels = tile_.groups.count * taps_.channels.count;
  const int64_t first = FirstChannelIn(conv);
  const int64_t at_once =
      IsChannelsLast(conv.images) ? channels : DivideUp(kFloatsAtOnce, channel_pitch_);
  for (int64_t image = tile_.images.first; image < tile_.images.end(); ++image) {
    for (int64_t channel = 0; channel < channels; channel += at_once) {
      const int64_t count = std::min(at_once, channels - channel);
      if (is_padded) std::memset(to, 0, count * channel_pitch_ * sizeof(float));
      CopyPhases(conv.images.From(image, first + channel), conv.input, count, to);
      to += count * channel_pitch_;
    }
  }
}

void Patch::Prefetch(const Convolution& conv, simd::PrefetchQueue& ahead) const {
  const auto covered = [&](int index) {
    const PatchAxis& axis = axes_[index];
    const int64_t first = std::max<int64_t>(axis.origin, 0);
    const int64_t last = axis.PositionOf(axis.phases - 1, axis.length - 1);
    return IndexRange{first, std::min(last + 1, conv.input[index]) - first};
  };
  const IndexRange rows = covered(0);
  const IndexRange columns = covered(1);
  const simd::Matrix& plane = conv.images.plane;
  if (rows.count <= 0 || columns.count <= 0 || plane.interleaved != nullptr) return;
  const int64_t channels = tile_.groups.count * taps_.channels.count;
  const int64_t bytes = SizeOf(plane.dtype);
  const int64_t span = (rows.count - 1) * plane.row_stride + columns.count * plane.column_stride;
  const int64_t runs = IsChannelsLast(conv.images) ? 1 : channels;
  // Most of a longer span would be the gaps between what is read.
  if (span <= 0 || span > 4 * channel_pitch_ * channels / runs) return;
  for (int64_t image = tile_.images.first; image < tile_.images.end(); ++image) {
    ahead.Add({conv.images.From(image, FirstChannelIn(conv), rows.first, columns.first).plane.data,
               runs, span * bytes, conv.images.channel_stride * bytes});
  }
}

void Patch::CopyPhases(const PlaneStack& image, std::array<int64_t, 2> sizes, int64_t channels,
                       float* to) const {
  const auto& [down, across] = axes_;
  for (int64_t row_phase = 0; row_phase < down.phases; ++row_phase) {
    const IndexRange rows = InsideOf(down, row_phase, sizes[0]);
    for (int64_t phase = 0; phase < across.phases; ++phase, to += plane_floats()) {
      const IndexRange columns = InsideOf(across, phase, sizes[1]);
      if (rows.count == 0 || columns.count == 0) continue;
      PlaneStack from = image.From(0, 0, down.PositionOf(row_phase, rows.first),
                                   across.PositionOf(phase, columns.first));
      // A step past the only sample could overflow.
      if (rows.count > 1) from.plane.row_stride *= down.step;
      if (columns.count > 1) from.plane.column_stride *= across.step;
      simd::WidenPlanes({from.plane, from.channel_stride, channels, rows.count, columns.count,
                         to + rows.first * row_pitch() + columns.first, channel_pitch_,
                         row_pitch()});
    }
  }
}

void Patch::ListTaps(int64_t channels, int32_t* offsets) const {
  const auto& [down, across] = axes_;
  const int64_t columns = taps_.columns.count;
  for (int64_t column = 0; column < columns; ++column) {
    offsets[column] =
        static_cast<int32_t>(column % across.phases * plane_floats() + across.ShiftOf(column));
  }
  for (int64_t row = 1; row < taps_.rows.count; ++row) {
    const auto shift = static_cast<int32_t>(row % down.phases * across.phases * plane_floats() +
                                            down.ShiftOf(row) * row_pitch());
    std::transform(offsets, offsets + columns, offsets + row * columns,
                   [shift](int32_t offset) { return offset + shift; });
  }
  RepeatOffsets(offsets, taps_.per_channel(), channels, channel_pitch_);
}

}  // namespace halfpipe::cpu
