// The specialized kernels. Each has a more general route that computes the same, and that serves
// on a GPU that is too old for the kernel, or on which it failed its self-check.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace halfpipe::cuda {

enum class FastPath : uint8_t {
  kWarpgroupProduct,  // wgmma, with the tape as its epilogue
  kTiledProduct,      // mma.sync, likewise
  kFewRowProduct,     // streams the right operand past 1 to 16 rows
  kFlashAttention,
  kSelection,  // top-k by a running threshold
  kTiledTranspose,
  kColumnReduction,
};
inline constexpr int kFastPathCount = static_cast<int>(FastPath::kColumnReduction) + 1;

class FastPaths {
 public:
  constexpr FastPaths() = default;
  constexpr FastPaths(std::initializer_list<FastPath> paths) {
    for (const FastPath path : paths) bits_ |= 1U << static_cast<int>(path);
  }

  // Those that a GPU has the instructions for. `architecture` is 90 for sm_90.
  static constexpr FastPaths Of(int architecture) {
    using enum FastPath;
    FastPaths paths = {kSelection, kTiledTranspose, kColumnReduction};
    if (architecture >= 80) paths = paths.With({kTiledProduct, kFewRowProduct, kFlashAttention});
    // Later GPUs dropped wgmma.
    return architecture == 90 ? paths.With({kWarpgroupProduct}) : paths;
  }

  constexpr bool Has(FastPath path) const { return (bits_ & FastPaths{path}.bits_) != 0; }
  constexpr FastPaths With(FastPaths others) const { return FromBits(bits_ | others.bits_); }
  constexpr FastPaths Without(FastPaths others) const { return FromBits(bits_ & ~others.bits_); }
  // Less than 2^kFastPathCount.
  constexpr unsigned bits() const { return bits_; }

 private:
  static constexpr FastPaths FromBits(unsigned bits) {
    FastPaths paths;
    paths.bits_ = bits;
    return paths;
  }

  unsigned bits_ = 0;
};

}  // namespace halfpipe::cuda
