#include "kernels/cpu/conv/tile_sums.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/conv/filters.h"
#include "kernels/cpu/conv/patch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/simd/conv/window_product.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {
namespace {

// No vector is longer.
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);

class ChainSums {
 public:
  ChainSums(const Convolution& conv, const ConvTile& tile, const Taps& chain, ConvLanes lanes)
      : conv_(conv), tile_(tile), chain_(chain), patch_(conv, tile, chain, lanes) {}

  // The sums of a panel of filters come out transposed. Its weights pass in blocks of channels,
  // each of which is prefetched while the one before it is multiplied.
  absl::StatusOr<Strip> AcrossFilters() {
    constexpr int64_t kBlockDepth = 576;
    const int64_t panel = std::max(PanelColumns(), Interleaving::kRows);
    const int64_t block_channels =
        EvenPart(chain_.channels.count, kBlockDepth / chain_.per_channel());
    const Boxes<3> blocks{{tile_.groups.count, tile_.filters.count, chain_.channels.count},
                          {1, panel, block_channels}};
    const auto filters_of = [&](const std::array<IndexRange, 3>& block) {
      const auto& [group, filters, channels] = block;
      return FilterBlock(
          conv_,
          {conv_.FirstFilterOf(tile_) + group.first * conv_.filters + filters.first, filters.count},
          {{chain_.channels.first + channels.first, channels.count}, chain_.rows, chain_.columns});
    };
    const int64_t pixels = tile_.pixels();
    const int64_t pitch = OddLinesOf(pixels);
    HP_RETURN_IF_ERROR(
        Prepare(FilterBlock::PackedFloats(panel, block_channels * chain_.per_channel()),
                pixels * panel, tile_.all_filters() * pitch));
    int32_t* const starts = taps_ + chain_.depth();
    patch_.ListWindows(starts);

    for (int64_t index = 0, count = blocks.size(); index < count; ++index) {
      const auto [group, filters, channels] = blocks[index];
      simd::WindowProduct product{.patch = floats_ + group.first * patch_.group_pitch(),
                                  .taps = taps_ + channels.first * chain_.per_channel(),
                                  .window_count = pixels,
                                  .filter_count = filters.count,
                                  .sums = staged_,
                                  .pitch = panel,
                                  .starts_chain = channels.first == 0};
      filters_of({group, filters, channels}).Load(packed_, product);
      simd::SumAcrossFilters(
          product, starts,
          index + 1 < count ? filters_of(blocks[index + 1]).ToPrefetch() : simd::NextFilters());
      if (channels.end() < chain_.channels.count) continue;
      simd::Prefetcher none;
      simd::WidenMatrix(simd::MatrixOfFloats(staged_, panel).Transposed(), filters.count, pixels,
                        sums_ + (group.first * tile_.filters.count + filters.first) * pitch, pitch,
                        none);
    }
    return StripOfFloats(sums_, pitch);
  }

  // The rows of the patch are taken as one long row. Windows that straddle two of them are computed
  // too, and then dropped.
  absl::StatusOr<Strip> AcrossPixels() {
    const int64_t filters = tile_.all_filters();
    const int64_t windows = (tile_.rows.count - 1) * patch_.row_pitch() + tile_.columns.count;
    const bool has_gaps = windows > tile_.pixels();
    const int64_t pitch = OddLinesOf(tile_.pixels());
    simd::WindowProduct product{
        .window_count = windows, .filter_count = tile_.filters.count, .pitch = OddLinesOf(windows)};
    HP_RETURN_IF_ERROR(Prepare(FilterBlock::PackedFloats(filters, chain_.depth()),
                               has_gaps ? filters * product.pitch : 0, filters * pitch));
    FilterBlock(conv_, {conv_.FirstFilterOf(tile_), filters}, chain_).Load(packed_, product);
    product.taps = taps_;
    for (int64_t group = 0; group < tile_.groups.count; ++group) {
      const int64_t first = group * tile_.filters.count;
      product.patch = floats_ + group * patch_.group_pitch();
      product.sums = (has_gaps ? staged_ : sums_) + first * product.pitch;
      simd::SumAcrossWindows(product, first);
    }
    if (has_gaps) {
      WidenPlanes({simd::MatrixOfFloats(staged_, patch_.row_pitch()), 0, product.pitch}, filters,
                  tile_.rows.count, tile_.columns.count, sums_, pitch, tile_.columns.count);
    }
    return StripOfFloats(sums_, pitch);
  }

 private:
  // Lays out the scratch, and fills the patch and its table of taps. The sizes count floats, and
  // are whole cache lines.
  absl::Status Prepare(int64_t packed, int64_t staged, int64_t sums) {
    thread_local Scratch tables;
    HP_ASSIGN_OR_RETURN(taps_, tables.Get<int32_t>(chain_.depth() + tile_.pixels()));
    HP_ASSIGN_OR_RETURN(packed_,
                        PackingScratch(packed + staged + sums + patch_.floats() + kLineFloats));
    staged_ = packed_ + packed;
    sums_ = staged_ + staged;
    floats_ = sums_ + sums;
    patch_.ListTaps(taps_);
    patch_.Fill(conv_, floats_);
    std::fill_n(floats_ + patch_.floats(), kLineFloats, 0.0F);
    return absl::OkStatus();
  }

  const Convolution& conv_;
  const ConvTile& tile_;
  const Taps& chain_;
  const Patch patch_;
  int32_t* taps_ = nullptr;  // followed by room for the start of each window
  float* packed_ = nullptr;  // filters
  float* staged_ = nullptr;  // sums, as the inner loops leave them
  float* sums_ = nullptr;
  float* floats_ = nullptr;  // of the patch
};

}  // namespace

absl::StatusOr<Strip> SumChain(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                               ConvLanes lanes) {
  ChainSums sums(conv, tile, chain, lanes);
  return lanes == ConvLanes::kFilters ? sums.AcrossFilters() : sums.AcrossPixels();
}

}  // namespace halfpipe::cpu
