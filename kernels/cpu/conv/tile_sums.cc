#include "kernels/cpu/conv/tile_sums.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/conv/filters.h"
#include "kernels/cpu/conv/patch.h"
#include "kernels/cpu/conv/window_classes.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/simd/conv/widen_planes.h"
#include "kernels/simd/conv/window_product.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

// In floats. No vector is longer.
constexpr int64_t kVectorRoom = kCacheLineBytes / sizeof(float);

// The filters pass in blocks of one group, one panel and some channels.
Boxes<3> FilterBlocksOf(const ConvTile& tile, const Taps& chain) {
  constexpr int64_t kBlockDepth = 576;
  const int64_t channels = std::max<int64_t>(kBlockDepth / chain.per_channel(), 1);
  return {Split::Into(tile.groups.count, 1),
          Split::Into(tile.filters.count, FilterPanel(), FilterPanel()),
          Split::Into(chain.channels.count, channels)};
}

FilterBlock FiltersOf(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                      const std::array<IndexRange, 3>& block) {
  const auto& [group, filters, channels] = block;
  return {conv,
          {conv.FirstFilterOf(tile) + group.first * conv.filters + filters.first, filters.count},
          {{chain.channels.first + channels.first, channels.count}, chain.rows, chain.columns}};
}

class ChainSums {
 public:
  ChainSums(const Convolution& conv, const ConvTile& tile, const Taps& chain, ConvLanes lanes)
      : conv_(conv), tile_(tile), chain_(chain), patch_(conv, tile, chain, lanes) {}

  absl::StatusOr<Strip> AcrossFilters(simd::PrefetchQueue& ahead) {
    const Boxes<3> blocks = FilterBlocksOf(tile_, chain_);
    const int64_t channels = blocks.axes[2].largest();
    const int64_t pitch = OddLinesOf(tile_.pixels());
    HP_RETURN_IF_ERROR(
        Prepare(channels, FilterBlock::PackedFloats(FilterPanel(), channels * chain_.per_channel()),
                RoundUp(tile_.pixels(), kVectorRoom) * FilterPanel(),
                (tile_.all_filters() + kVectorRoom) * pitch));
    for (const bool skips_padding : {true, false}) {
      WindowClasses classes;
      HP_RETURN_IF_ERROR(classes.Sort(conv_, patch_, taps_, channels, skips_padding));
      if (SumPanels(blocks, classes, pitch, ahead)) break;
    }
    return StripOfFloats(sums_, pitch);
  }

  // If that wastes fewer lanes, the rows of the patch are taken as one long row. Windows that
  // straddle two of them are then computed too, and dropped.
  absl::StatusOr<Strip> AcrossPixels(simd::PrefetchQueue& ahead) {
    const int64_t filters = tile_.all_filters();
    const int64_t columns = tile_.columns.count;
    const WindowRows rows = patch_.Rows();
    const bool has_gaps = rows.count * rows.windows > tile_.pixels();
    const int64_t pitch = OddLinesOf(tile_.pixels() + kVectorRoom);
    simd::WindowProduct product{.window_count = rows.windows,
                                .filter_count = tile_.filters.count,
                                .pitch = has_gaps ? OddLinesOf(rows.windows) : pitch,
                                .clears_zero_sign = conv_.may_skip_padding()};
    HP_RETURN_IF_ERROR(Prepare(chain_.channels.count,
                               FilterBlock::PackedFloats(filters, chain_.depth()),
                               has_gaps ? filters * product.pitch : 0, filters * pitch));
    FilterBlock(conv_, {conv_.FirstFilterOf(tile_), filters}, chain_).Load(packed_, product);
    product.taps = taps_;
    for (int64_t group = 0; group < tile_.groups.count; ++group) {
      const int64_t first = group * tile_.filters.count;
      for (int64_t row = 0; row < rows.count; ++row) {
        product.patch = floats_ + group * patch_.group_pitch() + row * patch_.row_pitch();
        product.sums = (has_gaps ? staged_ : sums_) + first * product.pitch + row * columns;
        simd::SumAcrossWindows(product, first, ahead);
      }
    }
    if (has_gaps) {
      simd::WidenPlanes({simd::MatrixOfFloats(staged_, patch_.row_pitch()), product.pitch, filters,
                         tile_.rows.count, columns, sums_, pitch, columns});
    }
    return StripOfFloats(sums_, pitch);
  }

  // None unless the layer is depthwise, and its windows move down by one of their own rows.
  std::optional<simd::WindowStack> Stack() const {
    const simd::WindowStack stack{tile_.rows.count, patch_.row_pitch(), chain_.rows.count};
    const bool stacks = conv_.filters == 1 && chain_.channels.count == 1 &&
                        chain_.rows.count == chain_.columns.count && patch_.axis(0).phases == 1 &&
                        patch_.axis(0).ShiftOf(1) == 1;
    const bool fills_lanes = 2 * tile_.columns.count > simd::BestMicrokernels().lanes;
    return stacks && fills_lanes && stack.is_supported() ? std::optional(stack) : std::nullopt;
  }

  absl::StatusOr<Strip> Stacked(const simd::WindowStack& stack, simd::PrefetchQueue& ahead) {
    const int64_t filters = tile_.groups.count;
    const int64_t pitch = OddLinesOf(tile_.pixels() + kVectorRoom);
    HP_RETURN_IF_ERROR(
        Prepare(1, FilterBlock::PackedFloats(filters, chain_.depth()), 0, filters * pitch));
    simd::WindowProduct product{.taps = taps_,
                                .window_count = tile_.columns.count,
                                .clears_zero_sign = conv_.may_skip_padding()};
    FilterBlock(conv_, {conv_.FirstFilterOf(tile_), filters}, chain_).Load(packed_, product);
    for (int64_t filter = 0; filter < filters; ++filter) {
      product.patch = floats_ + filter * patch_.group_pitch();
      product.sums = sums_ + filter * pitch;
      simd::SumStackedWindows(product, filter, stack, ahead);
    }
    return StripOfFloats(sums_, pitch);
  }

 private:
  // Each block of filters is prefetched while the one before it is multiplied. A panel's sums come
  // out transposed. Returns false if taps were skipped that may matter: zero times an infinite
  // weight is NaN. Such a weight shows in every window that skips nothing.
  bool SumPanels(const Boxes<3>& blocks, const WindowClasses& classes, int64_t pitch,
                 simd::PrefetchQueue& ahead) const {
    const int64_t panel = FilterPanel();
    for (int64_t index = 0, count = blocks.size(); index < count; ++index) {
      const auto [group, filters, channels] = blocks[index];
      const bool is_last = channels.end() == chain_.channels.count;
      simd::WindowProduct product{.patch = floats_ + group.first * patch_.group_pitch() +
                                           channels.first * patch_.channel_pitch(),
                                  .filter_count = filters.count,
                                  .sums = staged_,
                                  .pitch = panel,
                                  .starts_chain = channels.first == 0,
                                  .clears_zero_sign = is_last && conv_.may_skip_padding()};
      FiltersOf(conv_, tile_, chain_, {group, filters, channels}).Load(packed_, product);
      ahead.SetUrgent(index + 1 < count
                          ? FiltersOf(conv_, tile_, chain_, blocks[index + 1]).Memory()
                          : simd::MemoryRuns());
      for (const WindowClasses::Class& each : classes.all()) {
        product.taps = each.taps;
        product.filter_taps = each.filter_taps;
        product.depth = channels.count * each.taps_per_channel;
        product.window_count = std::ssize(each.windows);
        simd::SumAcrossFilters(product, each.windows.data(), ahead);
      }
      if (!is_last) continue;
      const std::span complete(staged_ + classes.all()[0].windows[0].row * panel, filters.count);
      const auto is_finite = [](float sum) { return std::isfinite(sum); };
      if (classes.all().size() > 1 && !std::ranges::all_of(complete, is_finite)) return false;
      simd::TransposeSums(product, tile_.pixels(),
                          sums_ + (group.first * tile_.filters.count + filters.first) * pitch,
                          pitch);
    }
    return true;
  }

  // Lays out the scratch, fills the patch, and lists the taps of `channels` channels. The other
  // sizes count floats, and are whole cache lines.
  absl::Status Prepare(int64_t channels, int64_t packed, int64_t staged, int64_t sums) {
    thread_local Scratch tables;
    HP_ASSIGN_OR_RETURN(taps_, tables.Get<int32_t>(channels * chain_.per_channel()));
    HP_ASSIGN_OR_RETURN(packed_,
                        PackingScratch(packed + staged + sums + patch_.floats() + kVectorRoom));
    staged_ = packed_ + packed;
    sums_ = staged_ + staged;
    floats_ = sums_ + sums;
    patch_.ListTaps(channels, taps_);
    patch_.Fill(conv_, floats_);
    std::fill_n(floats_ + patch_.floats(), kVectorRoom, 0.0F);
    return absl::OkStatus();
  }

  const Convolution& conv_;
  const ConvTile& tile_;
  const Taps& chain_;
  const Patch patch_;
  int32_t* taps_ = nullptr;
  float* packed_ = nullptr;  // filters
  float* staged_ = nullptr;  // sums, as the inner loops leave them
  float* sums_ = nullptr;
  float* floats_ = nullptr;  // of the patch
};

}  // namespace

absl::StatusOr<Strip> SumChain(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                               ConvLanes lanes, simd::PrefetchQueue& ahead) {
  ChainSums sums(conv, tile, chain, lanes);
  if (lanes == ConvLanes::kFilters) return sums.AcrossFilters(ahead);
  const std::optional<simd::WindowStack> stack = sums.Stack();
  return stack ? sums.Stacked(*stack, ahead) : sums.AcrossPixels(ahead);
}

void PrefetchChain(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                   ConvLanes lanes, simd::PrefetchQueue& ahead) {
  ahead.Add(FiltersOf(conv, tile, chain, FilterBlocksOf(tile, chain)[0]).Memory());
  Patch(conv, tile, chain, lanes).Prefetch(conv, ahead);
}

}  // namespace halfpipe::cpu
