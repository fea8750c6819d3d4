// The specialized kernels. Each has a more general route that computes the same, and that serves
// on a GPU that is too old for the kernel, or on which it failed its self-check.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace halfpipe::cuda {

enum class FastPath : uint8_t {
  // Products with the tape as their epilogue. The first two use wgmma, and the others mma.sync.
  kWideWarpgroupProduct,
  kWarpgroupProduct,
  kLargeTiledProduct,
  kTiledProduct,
  kFewRowProduct,  // streams the right operand past 1 to 16 rows
  kFlashAttention,
  kSelection,  // top-k by a running threshold
  kTiledTranspose,
  kShortRows,  // reductions that keep their row in registers
  kColumnReduction,
};
inline constexpr int kFastPathCount = static_cast<int>(FastPath::kColumnReduction) + 1;

// By FastPath, for logs and flags.
inline constexpr std::array kFastPathNames = {"wide_warpgroup_product",
                                              "warpgroup_product",
                                              "large_tiled_product",
                                              "tiled_product",
                                              "few_row_product",
                                              "flash_attention",
                                              "selection",
                                              "tiled_transpose",
                                              "short_rows",
                                              "column_reduction"};
static_assert(kFastPathNames.size() == kFastPathCount);

constexpr const char* NameOf(FastPath path) { return kFastPathNames[static_cast<int>(path)]; }

class FastPaths {
 public:
  constexpr FastPaths() = default;
  constexpr FastPaths(std::initializer_list<FastPath> paths) {
    for (const FastPath path : paths) bits_ |= 1U << static_cast<int>(path);
  }

  static constexpr FastPaths All() { return FromBits((1U << kFastPathCount) - 1); }
  // Those that a GPU has the instructions for. `architecture` is 90 for sm_90.
  static constexpr FastPaths Of(int architecture) {
    using enum FastPath;
    FastPaths paths = {kSelection, kTiledTranspose, kShortRows, kColumnReduction};
    if (architecture >= 80)
      paths = paths.With({kLargeTiledProduct, kTiledProduct, kFewRowProduct, kFlashAttention});
    // Later GPUs dropped wgmma.
    return architecture == 90 ? paths.With({kWideWarpgroupProduct, kWarpgroupProduct}) : paths;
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
