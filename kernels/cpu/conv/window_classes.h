// Sorts a tile's windows by the taps that they need. In a small image much of the work would be to
// multiply the padding: a sixth of it for 3 x 3 windows on 7 x 7. So windows along each edge leave
// out their outermost row or column of taps.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/cpu/conv/patch.h"
#include "kernels/simd/conv/window_product.h"

namespace halfpipe::cpu {

// Its tables belong to the thread, which can therefore use only one at a time.
class WindowClasses {
 public:
  struct Class {
    std::span<const simd::WindowPlace> windows;
    // As in simd::WindowProduct.
    const int32_t* taps = nullptr;
    const int32_t* filter_taps = nullptr;
    int64_t taps_per_channel = 0;
  };

  // `taps` are the offsets that Patch::ListTaps() gives for `channels` channels.
  absl::Status Sort(const ConvShape& shape, const Patch& patch, const int32_t* taps,
                    int64_t channels, bool skips_padding);

  // The first has all the taps, and at least one window.
  std::span<const Class> all() const { return std::span(classes_).first(count_); }

 private:
  std::array<Class, 5> classes_;
  size_t count_ = 0;
};

}  // namespace halfpipe::cpu
