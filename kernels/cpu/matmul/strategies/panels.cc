// The general strategy, in the manner of BLIS. A block of `a` is packed into L2, unless it is rows
// of f32 already, and is multiplied by one packed panel of `b` at a time, while the next panel is
// prefetched. Neither operand is ever packed whole, so weights are stored once, and 16-bit ones are
// read from memory as 16 bits.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/chained_strategy.h"
#include "kernels/cpu/matmul/strategies/matrices.h"
#include "kernels/cpu/matmul/strategies/packing.h"
#include "kernels/cpu/matmul/strategies/row_groups.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/matmul/subnormal_kernels.h"
#include "kernels/simd/processor.h"

namespace halfpipe::cpu {
namespace {

using simd::Microkernels;
using simd::Prefetcher;

struct Blocking {
  int64_t panel_columns = 0;
  int64_t panel_depth = 0;
  int64_t block_depth = 0;  // of `a`; a multiple of the panel's
};

bool IsReadInPlace(const simd::Matrix& a) { return IsPlainFloat(a) && a.column_stride == 1; }

Blocking BlockingFor(const Product& product, const Microkernels& micro, int64_t depth_per_word) {
  constexpr int64_t kDepthStep = 32;  // a cache line of 16-bit elements
  constexpr int64_t kFewRows = 40;
  constexpr int64_t kGoodDepth = 512;
  const int64_t width = std::min(PanelColumns(), RoundUp(product.columns, micro.lanes));
  const bool has_few_rows = product.rows <= kFewRows;
  if (has_few_rows && product.b.column_stride == 1 && product.columns > width) {
    // This case is bound by memory bandwidth, which is highest when only a few rows of `b` are read
    // at a time. So the panels are shallow.
    return {width, 2 * kDepthStep, 2 * kDepthStep};
  }
  if (!has_few_rows && IsReadInPlace(product.a)) {
    // Rows of a page or more stream well from L3, and use all the sets of L2 whatever their pitch.
    constexpr int64_t kPageFloats = 1024;
    const int64_t depth = EvenPart(product.depth, kPageFloats, kDepthStep);
    return {width, depth, depth};
  }
  // A block of `a` takes a quarter of L2. Packing a panel is fastest if it fits half of L1. With
  // many rows, though, deeper panels win, because the sums are loaded and stored less often.
  const int64_t block_depth = Caches().l2 / 4 / product.rows * depth_per_word;
  int64_t most_depth = Caches().l1 / 2 / width * depth_per_word;
  if (!has_few_rows) {
    most_depth = std::max(most_depth, std::min(kGoodDepth * depth_per_word, block_depth));
  }
  const int64_t depth = EvenPart(product.depth, most_depth / kDepthStep * kDepthStep, kDepthStep);
  const int64_t panels = std::max<int64_t>(block_depth / depth, 1);
  return {width, depth, EvenPart(product.depth, panels * depth, depth)};
}

// Judges by a sample whether so many elements are subnormal in f32 that computing in f64 is faster.
bool HasManySubnormals(const simd::Matrix& matrix, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 4;
  if (matrix.dtype == DType::kF16 || IsByte(matrix.dtype)) return false;
  std::array<float, kSide * kSide> sample;
  Prefetcher none;
  simd::WidenMatrix(matrix.WithStrides((rows - 1) / (kSide - 1) * matrix.row_stride,
                                       (columns - 1) / (kSide - 1) * matrix.column_stride),
                    kSide, kSide, sample.data(), kSide, none);
  const auto is_subnormal = [](float element) { return std::fpclassify(element) == FP_SUBNORMAL; };
  return std::ranges::count_if(sample, is_subnormal) > kSide;
}

const Microkernels::ByVectors& KernelsForFloats(const Product& chain) {
  // A smaller product is not worth the sample's cache misses.
  constexpr int64_t kLeastMultiplyAdds = 1 << 22;
  const auto& [a, b, rows, columns, depth] = chain;
  if (rows * columns * depth >= kLeastMultiplyAdds && simd::SubnormalsAreSlow() &&
      (HasManySubnormals(a, rows, depth) || HasManySubnormals(b, depth, columns))) {
    if (const auto* kernels = simd::SubnormalKernels(IsHalf(a.dtype) && IsHalf(b.dtype)))
      return *kernels;
  }
  return simd::BestMicrokernels().on_panel;
}

// A panel as Microkernels::InPlace::packing reads it.
struct Unpacked {
  const std::byte* data = nullptr;
  int64_t pitch = 0;
  int64_t group_pitch = 0;
};

// Computes one chain of each element. A panel is a Rect of `b`.
template <class Packing>
class ChainMultiplier {
 public:
  ChainMultiplier(const Product& product, const Microkernels::ByVectors& kernels)
      : product_(product),
        micro_(simd::BestMicrokernels()),
        kernels_(kernels),
        blocking_(BlockingFor(product, micro_, Packing::kDepthPerWord)),
        packs_a_(!IsReadInPlace(product.a)),
        a_pitch_(packs_a_ ? OddLinesOf(WordsOf(blocking_.block_depth)) : product.a.row_stride),
        groups_(product.rows) {}

  // Returns false, with the sums unfinished, on meeting elements that the packing cannot hold.
  absl::StatusOr<bool> Run(float* sums, int64_t pitch, ChainStart start) {
    const int64_t a_floats = packs_a_ ? product_.rows * a_pitch_ : 0;
    const int64_t b_floats = blocking_.panel_columns * WordsOf(blocking_.panel_depth);
    HP_ASSIGN_OR_RETURN(packed_a_, PackingScratch(a_floats + b_floats));
    float* packed_b = packed_a_ + a_floats;

    Rect panel = PanelAt(0, 0);
    while (panel.rows > 0) {
      const int64_t depth_in_block = panel.row % blocking_.block_depth;
      if (depth_in_block == 0 && panel.column == 0 && !PackA(panel)) return false;
      const Rect next = After(panel);
      const int64_t words = WordsOf(panel.rows);
      const simd::Matrix b = product_.b.From(panel.row, panel.column);
      std::optional<Unpacked> unpacked = ToPackOnFirstUse(b, panel);
      const int64_t packing_ticks = unpacked ? 0 : words * panel.columns / simd::kElementsPerTick;
      Prefetcher ahead =
          PrefetcherOf(next, packing_ticks + groups_.size() * (words / simd::kDepthPerTick));
      const int64_t vectors = DivideUp(panel.columns, micro_.lanes);
      if (!unpacked &&
          !Packing::PackB(b, panel.rows, panel.columns, packed_b, vectors * micro_.lanes, ahead)) {
        return false;
      }
      simd::MicroProduct whole{
          .a = packs_a_ ? packed_a_ + WordsOf(depth_in_block)
                        : reinterpret_cast<const float*>(product_.a.data) + panel.row,
          .a_pitch = a_pitch_,
          .b = packed_b,
          .depth = words,
          .c = sums + panel.column,
          .c_pitch = pitch,
          .starts_chain = panel.row == 0 && start == ChainStart::kFromZero};
      groups_.ForEach(whole, [&](const simd::MicroProduct& part, int64_t rows) {
        Prefetcher& ticked = ahead.done() ? next_a_ : ahead;
        if (!unpacked) return kernels_[vectors - 1][rows - 1](part, ticked);
        simd::MicroProduct packing = part;
        packing.b = unpacked->data;
        packing.b_pitch = unpacked->pitch;
        packing.group_pitch = unpacked->group_pitch;
        packing.panel = packed_b;
        micro_.in_place(b.dtype).packing[rows - 1](packing, ticked);
        unpacked.reset();
      });
      panel = next;
    }
    return true;
  }

 private:
  static int64_t WordsOf(int64_t depth) { return DivideUp(depth, Packing::kDepthPerWord); }

  // If the first group of rows can pack the panel as it goes, returns where that is in memory.
  std::optional<Unpacked> ToPackOnFirstUse(const simd::Matrix& b, const Rect& panel) const {
    const int64_t first_rows = DivideUp(product_.rows, groups_.size());
    if (&kernels_ != &micro_.on_panel || panel.columns < micro_.max_vectors * micro_.lanes ||
        micro_.in_place(b.dtype).packing[first_rows - 1] == nullptr) {
      return std::nullopt;
    }
    if (b.interleaved == nullptr) {
      if (b.column_stride != 1) return std::nullopt;
      return Unpacked{b.data, b.row_stride, Interleaving::kRows};
    }
    const auto grouped = simd::GroupedColumns::Of(b, panel.rows);
    if (!grouped || grouped->first_whole() > 0 || grouped->end() < panel.columns)
      return std::nullopt;
    return Unpacked{grouped->PlainAt(0).data, Interleaving::kRows,
                    Interleaving::kRows * b.column_stride};
  }

  Rect PanelAt(int64_t depth, int64_t column) const {
    return {depth, std::min(blocking_.panel_depth, product_.depth - depth), column,
            std::min(blocking_.panel_columns, product_.columns - column)};
  }

  // The next panel: along K within the current block of `a`, then across the columns, then on to
  // the next block. The panel after the last has no rows.
  Rect After(const Rect& panel) const {
    const int64_t depth = panel.row + panel.rows;
    const int64_t column = panel.column + panel.columns;
    if (depth % blocking_.block_depth != 0 && depth < product_.depth)
      return PanelAt(depth, panel.column);
    if (column == product_.columns) return PanelAt(depth, 0);
    return PanelAt(panel.row - panel.row % blocking_.block_depth, column);
  }

  Prefetcher PrefetcherOf(const Rect& panel, int64_t ticks) const {
    return product_.b.From(panel.row, panel.column).PrefetcherFor(panel.rows, panel.columns, ticks);
  }

  int64_t BlockDepthAt(int64_t depth) const {
    return std::min(blocking_.block_depth, product_.depth - depth);
  }

  bool PackA(const Rect& first_panel) {
    const int64_t start = first_panel.row;
    const int64_t depth = BlockDepthAt(start);
    Prefetcher ahead;
    if (start == 0)
      ahead = PrefetcherOf(first_panel, product_.rows * WordsOf(depth) / simd::kElementsPerTick);
    if (packs_a_ && !Packing::PackA(product_.a.From(0, start), product_.rows, depth, packed_a_,
                                    a_pitch_, ahead)) {
      return false;
    }
    if (start + depth == product_.depth) return true;
    const int64_t ticks = groups_.size() * WordsOf(depth) / simd::kDepthPerTick / 2 *
                          DivideUp(product_.columns, blocking_.panel_columns);
    next_a_ = product_.a.From(0, start + depth)
                  .PrefetcherFor(product_.rows, BlockDepthAt(start + depth), ticks);
    return true;
  }

  const Product product_;
  const Microkernels& micro_;
  const Microkernels::ByVectors& kernels_;
  const Blocking blocking_;
  const bool packs_a_;
  const int64_t a_pitch_;
  const RowGroups groups_;
  float* packed_a_ = nullptr;
  Prefetcher next_a_;  // for the next block of `a`; ticked once the next panel of `b` is prefetched
};

class PanelsStrategy final : public ChainedStrategy {
 public:
  using ChainedStrategy::ChainedStrategy;

 private:
  const char* base_name() const override { return "packed panels"; }
  bool CanRunChain(const Product& /*chain*/) const override { return true; }
  bool IsFastForChain(const Product& /*chain*/) const override { return true; }

  absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                             ChainStart start) const override {
    return MultiplyByPanels(chain, sums, pitch, start);
  }
};

// The same loops around the dot instruction of AVX512-BF16, which does two steps of depth at once.
class PanelsOfPairsStrategy final : public ChainedStrategy {
 public:
  using ChainedStrategy::ChainedStrategy;

 private:
  const char* base_name() const override { return "packed panels of bf16 pairs"; }

  bool CanRunChain(const Product& chain) const override {
    return simd::CanPair(chain.a) && simd::CanPair(chain.b);
  }
  bool IsFastForChain(const Product& /*chain*/) const override {
    return simd::BestMicrokernels().pairs_are_faster;
  }

  absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                             ChainStart start) const override {
    // Sums that earlier pieces left could not be restored for the fallback below.
    if (start == ChainStart::kFromSums) return MultiplyByPanels(chain, sums, pitch, start);
    HP_ASSIGN_OR_RETURN(
        const bool done,
        ChainMultiplier<Paired>(chain, simd::BestMicrokernels().on_pairs).Run(sums, pitch, start));
    // If packing met a value for which the dot instruction might differ from f32 multiply-adds, the
    // chain starts again in f32.
    return done ? absl::OkStatus() : MultiplyByPanels(chain, sums, pitch);
  }
};

}  // namespace

absl::Status MultiplyByPanels(const Product& chain, float* sums, int64_t pitch, ChainStart start) {
  return ChainMultiplier<Widened>(chain, KernelsForFloats(chain)).Run(sums, pitch, start).status();
}

const Strategy& Panels(Orientation orientation) { return InstanceOf<PanelsStrategy>(orientation); }

const Strategy& PanelsOfPairs(Orientation orientation) {
  return InstanceOf<PanelsOfPairsStrategy>(orientation);
}

}  // namespace halfpipe::cpu
