// What the fake driver keeps in a CUtensorMap, whose real contents are not documented.
#pragma once

#include <array>
#include <cstdint>

namespace halfpipe::cuda::ptx {

// A tensor in global memory, and the box that one bulk copy takes from it. Axis 0 is contiguous.
struct TensorMap {
  static constexpr int kMaxRank = 5;
  static constexpr uint32_t kMagic = 0x70616d74;

  uint32_t magic = kMagic;
  uint8_t rank = 0;
  uint8_t element_bytes = 0;
  // 32, 64 or 128, or 0 for none.
  uint8_t swizzle_bytes = 0;
  uint64_t address = 0;
  std::array<uint64_t, kMaxRank> sizes = {};
  // In bytes.
  std::array<uint64_t, kMaxRank> strides = {};
  std::array<uint16_t, kMaxRank> box = {};
};

// Where a swizzle moves the 16 bytes at a shared address: bits 7 to 9 are XORed into bits 4 to 6,
// or as many of those as a row of `swizzle_bytes` has.
constexpr uint32_t Swizzle(uint32_t address, uint32_t swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ (address >> 3 & (swizzle_bytes - 16));
}

}  // namespace halfpipe::cuda::ptx
