// Pooling. Neighbouring threads have neighbouring columns of the result, so a warp reads whole
// cache lines, and L1 serves the taps that windows share.
#pragma once

#include "kernels/cuda/kernel/epilogue.h"
#include "kernels/cuda/kernel/pool/abi.h"
#include "kernels/cuda/kernel/rows.h"

namespace halfpipe::kernel {

// The taps of one window that are inside the image, along one axis.
struct PoolTaps {
  HP_DEVICE PoolTaps(const PoolAxis& axis, Word window) {
    const Word start = axis.start + window * axis.stride;
    const Word first = max(start, Word{0});
    offset = first * axis.input_stride;
    count = static_cast<int>(min(start + axis.size, axis.inputs) - first);
  }

  Word offset;
  int count;
};

template <typename Type, typename Reduction>
struct Pool {
  using Arguments = PoolArguments;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 2;

  // A launch has few enough results for 32-bit divisions.
  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& arguments, const Epilogue& epilogue) {
    const Word* sizes = epilogue.sizes();
    Spot<4, kGroup> at;
    unsigned rest = Epilogue::Block() * kThreads + ThreadInBlock();
    HP_UNROLL
    for (int axis = 3; axis > 0; --axis) {
      const auto size = static_cast<unsigned>(sizes[axis]);
      const unsigned parts = axis == 2 ? (size + kPoolRows - 1) / kPoolRows : size;
      at.index[axis] = rest % parts * (axis == 2 ? kPoolRows : 1);
      rest /= parts;
    }
    if (rest >= sizes[0]) return;
    at.index[0] = rest;
    at.count = 1;

    const PoolTaps columns(arguments.width, at.index[3]);
    const Word corner = at.index[0] * arguments.image_stride +
                        at.index[1] * arguments.channel_stride + columns.offset;
    HP_NO_UNROLL
    for (const Word end = min(at.index[2] + kPoolRows, sizes[2]); at.index[2] < end;
         ++at.index[2]) {
      const PoolTaps rows(arguments.height, at.index[2]);
      float total = Reduction::Identity();
      for (int y = 0; y < rows.count; ++y) {
        const Word line = corner + rows.offset + y * arguments.height.input_stride;
        total = Reduction::Combine(total, Line(arguments.input + line * kSize<Type>,
                                               arguments.width.input_stride, columns.count));
      }
      epilogue(at, {{total}});
    }
  }

 private:
  // Loads a few taps before it uses any, so that their latencies overlap.
  static HP_DEVICE float Line(Word address, Word stride, int count) {
    constexpr int kAtOnce = 4;
    float total = Reduction::Identity();
    HP_NO_UNROLL
    for (; count > 0; count -= kAtOnce, address += kAtOnce * stride * kSize<Type>) {
      typename Type::Stored taps[kAtOnce] = {};
      HP_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < count) taps[i] = Global<typename Type::Stored>(address + i * stride * kSize<Type>);
      }
      HP_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < count) total = Reduction::Combine(total, Type::Widen(taps[i]));
      }
    }
    return total;
  }
};

}  // namespace halfpipe::kernel
