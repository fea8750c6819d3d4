// A convolution of any float types on plain multiply-adds, and how both kernels load windows.
#pragma once

#include "kernels/cuda/kernel/conv/abi.h"
#include "kernels/cuda/kernel/epilogue.h"

namespace halfpipe::kernel {

// The windows of kGroup neighbouring pixels in one row of the result.
template <typename Type>
class NeighbourWindows {
 public:
  // `at` gives the image and the first pixel. With a count of 0, nothing is ever read.
  HP_DEVICE NeighbourWindows(const ConvArguments& conv, const Spot<4, kGroup>& at, Word group)
      : conv_(conv),
        address_(conv.images.address + (at.index[0] * conv.images.strides[0] +
                                        group * conv.channels * conv.images.strides[1]) *
                                           kSize<Type>),
        top_(at.index[2] * conv.stride[0] - conv.padding[0]),
        left_(at.index[3] * conv.stride[1] - conv.padding[1]),
        count_(at.count) {}

  // One tap of each window, or zero where that is in the padding.
  HP_DEVICE Packet<Type, kGroup> Tap(Word channel, int row, int column) const {
    const Word* strides = conv_.images.strides;
    const Word y = top_ + Word{row} * conv_.dilation[0];
    Word x = left_ + Word{column} * conv_.dilation[1];
    Word address =
        address_ + (channel * strides[1] + y * strides[2] + x * strides[3]) * kSize<Type>;
    const int count = IsBelow(y, conv_.input[0]) ? count_ : 0;
    Packet<Type, kGroup> packet = {};
    HP_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      if (i < count && IsBelow(x, conv_.input[1])) {
        packet.Put(i, Global<typename Type::Stored>(address));
      }
      x += conv_.stride[1];
      address += conv_.stride[1] * strides[3] * kSize<Type>;
    }
    return packet;
  }

 private:
  // False for a negative position too.
  static HP_DEVICE bool IsBelow(unsigned long long position, unsigned long long size) {
    return position < size;
  }

  const ConvArguments& conv_;
  const Word address_;
  const Word top_;
  const Word left_;
  const int count_;
};

// Sets the column and the count from the number of a group of pixels within its row.
HP_DEVICE void PlaceInRow(Spot<4, kGroup>& at, Word group, Word width) {
  at.index[3] = group * kGroup;
  at.count = width - at.index[3] < kGroup ? static_cast<int>(width - at.index[3]) : kGroup;
}

// A thread sums a group of pixels for kFilters filters of one group.
template <typename Image, typename Weight, int kFilters>
class DirectConv {
 public:
  using Arguments = ConvArguments;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 1;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& conv, const Epilogue& epilogue) {
    const Word* sizes = epilogue.sizes();
    const Word counts[] = {sizes[0], conv.groups, (conv.filters + kFilters - 1) / kFilters,
                           sizes[2], (sizes[3] + kGroup - 1) / kGroup};
    const Word items = counts[0] * counts[1] * counts[2] * counts[3] * counts[4];
    HP_NO_UNROLL
    for (Word item = ThreadInGrid(); item < items; item += ThreadCount()) {
      Spot<5, 1> place;
      place.Place<0, 5>(counts, item);
      const Word group = place.index[1];
      const Word first = place.index[2] * kFilters;
      const int filters =
          conv.filters - first < kFilters ? static_cast<int>(conv.filters - first) : kFilters;
      Spot<4, kGroup> at = {{place.index[0], group * conv.filters + first, place.index[3]}};
      PlaceInRow(at, place.index[4], sizes[3]);

      Lanes<float, kGroup> totals[kFilters] = {};
      Sum(conv, NeighbourWindows<Image>(conv, at, group), at.index[1], filters, totals);
      HP_NO_UNROLL
      for (int i = 0; i < filters; ++i, ++at.index[1]) {
        epilogue(at, totals[0]);
        // Shifts the sums down, since indexing them by `i` would move them to local memory.
        HP_UNROLL
        for (int filter = 1; filter < kFilters; ++filter) totals[filter - 1] = totals[filter];
      }
    }
  }

 private:
  // One accumulator would stop growing, so the sums of this many taps are added up in turn.
  static constexpr int kChainTaps = 4096;

  static HP_DEVICE void Sum(const Arguments& conv, const NeighbourWindows<Image>& windows,
                            Word first_filter, int filters,
                            Lanes<float, kGroup> (&totals)[kFilters]) {
    const Word* strides = conv.weights.strides;
    Word channel = 0;
    int row = 0;
    int column = 0;
    while (channel < conv.channels) {
      Lanes<float, kGroup> sums[kFilters] = {};
      HP_NO_UNROLL
      for (int tap = 0; tap < kChainTaps && channel < conv.channels; ++tap) {
        const auto pixels = windows.Tap(channel, row, column);
        const Word offset = channel * strides[1] + row * strides[2] + column * strides[3];
        HP_UNROLL
        for (int filter = 0; filter < kFilters; ++filter) {
          const Word own = first_filter + (filter < filters ? filter : 0);
          const float weight = Weight::Widen(Global<typename Weight::Stored>(
              conv.weights.address + (own * strides[0] + offset) * kSize<Weight>));
          HP_UNROLL
          for (int i = 0; i < kGroup; ++i) {
            sums[filter].lane[i] = __fmaf_rn(pixels[i], weight, sums[filter].lane[i]);
          }
        }
        if (++column < conv.size[1]) continue;
        column = 0;
        if (++row < conv.size[0]) continue;
        row = 0;
        ++channel;
      }
      HP_UNROLL
      for (int filter = 0; filter < kFilters; ++filter) {
        HP_UNROLL
        for (int i = 0; i < kGroup; ++i) totals[filter].lane[i] += sums[filter].lane[i];
      }
    }
  }
};

}  // namespace halfpipe::kernel
