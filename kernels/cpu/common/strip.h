// Views of memory that kernels pass to each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tensor/interleaving.h"

namespace halfpipe::cpu {

// Rows of consecutive elements, `pitch` bytes apart.
struct Strip {
  std::byte* data = nullptr;
  int64_t pitch = 0;

  std::byte* Row(int64_t row) const { return data + row * pitch; }
};

// `pitch` counts floats.
inline Strip StripOfFloats(float* rows, int64_t pitch) {
  return {reinterpret_cast<std::byte*>(rows), pitch * int64_t{sizeof(float)}};
}

// The elements of a buffer from element `first` on.
struct Region {
  std::byte* data = nullptr;
  int64_t first = 0;
  // If false, this is one band's part, which the next step will soon read and so should stay in
  // cache.
  bool is_whole = false;
  // Set if the buffer is an interleaved weight. Addresses are then computed as if it were
  // row-major, and are read only through this.
  const InterleavedMemory* interleaved = nullptr;
};

}  // namespace halfpipe::cpu
