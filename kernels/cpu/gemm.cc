// Neither operand is ever packed whole. A block of `a` is widened into L2, and `b` passes through
// L1 one widened panel at a time, while the next panel is prefetched. So weights are held once, as
// they came, and are read from memory at their own size.
#include "kernels/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>

#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tape_program.h"
#include "kernels/simd/lane_kernels.h"
#include "kernels/simd/microkernel.h"

namespace halfpipe::cpu {
namespace {

using simd::Lookahead;
using simd::Microkernels;

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kLineFloats = kCacheLineBytes / kFloatBytes;

struct CacheFloats {
  int64_t l1 = 0;
  int64_t l2 = 0;
};

// A system that does not know its caches says 0.
const CacheFloats& Caches() {
  static const CacheFloats caches = {
      std::clamp<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10, 128 << 10) / kFloatBytes,
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) / kFloatBytes};
  return caches;
}

struct Blocking {
  int64_t panel_columns = 0;
  int64_t panel_depth = 0;
  int64_t block_depth = 0;  // of `a`; a multiple of the panel's
};

// A panel takes half of L1, and a block of `a` a quarter of L2.
Blocking BlockingFor(const Product& product, const Microkernels& micro) {
  constexpr int64_t kDepthStep = 32;  // a cache line of 16-bit elements
  const int64_t columns = micro.max_vectors * micro.lanes;
  if (product.rows <= Microkernels::kMaxRows && product.b.column_stride == 1 &&
      product.columns > columns) {
    // Memory is the limit, and it is quickest along a few rows of `b` at a time.
    return {columns, kDepthStep, kDepthStep};
  }
  const int64_t width = std::min(columns, RoundUp(product.columns, micro.lanes));
  const int64_t depth =
      EvenPart(product.depth, Caches().l1 / 2 / width / kDepthStep * kDepthStep, kDepthStep);
  const int64_t panels = std::max<int64_t>(Caches().l2 / 4 / product.rows / depth, 1);
  return {width, depth, EvenPart(product.depth, panels * depth, depth)};
}

// Computes one chain of each element. A panel is a Rect of `b`.
class ChainMultiplier {
 public:
  ChainMultiplier(const Product& product, const Microkernels& micro)
      : product_(product),
        micro_(micro),
        blocking_(BlockingFor(product, micro)),
        // An odd number of lines keeps the rows from evicting each other.
        a_pitch_((DivideUp(blocking_.block_depth, kLineFloats) | 1) * kLineFloats),
        micro_calls_(DivideUp(product.rows, Microkernels::kMaxRows)) {}

  absl::Status Run(float* sums, int64_t pitch) {
    thread_local Scratch scratch;
    const int64_t a_floats = product_.rows * a_pitch_;
    HP_ASSIGN_OR_RETURN(
        packed_a_, scratch.Get<float>(a_floats + blocking_.panel_columns * blocking_.panel_depth));
    packed_b_ = packed_a_ + a_floats;

    Rect panel = PanelAt(0, 0);
    while (panel.rows > 0) {
      const int64_t depth_in_block = panel.row % blocking_.block_depth;
      if (depth_in_block == 0 && panel.column == 0) PackA(panel);
      const Rect next = After(panel);
      Lookahead ahead = PrefetcherOf(next, panel.rows * panel.columns / simd::kElementsPerBeat +
                                               micro_calls_ * (panel.rows / simd::kDepthPerBeat));
      const int64_t vectors = DivideUp(panel.columns, micro_.lanes);
      PackB(panel, vectors * micro_.lanes, ahead);
      MultiplyPanel({packed_a_ + depth_in_block, a_pitch_, packed_b_, panel.rows,
                     sums + panel.column, pitch, /*starts_chain=*/panel.row == 0},
                    vectors, ahead);
      panel = next;
    }
    return absl::OkStatus();
  }

 private:
  Rect PanelAt(int64_t depth, int64_t column) const {
    return {depth, std::min(blocking_.panel_depth, product_.depth - depth), column,
            std::min(blocking_.panel_columns, product_.columns - column)};
  }

  // Down the block of `a`, then across, then on to the next block. Past the end it has no rows.
  Rect After(const Rect& panel) const {
    const int64_t depth = panel.row + panel.rows;
    const int64_t column = panel.column + panel.columns;
    if (depth % blocking_.block_depth != 0 && depth < product_.depth)
      return PanelAt(depth, panel.column);
    if (column == product_.columns) return PanelAt(depth, 0);
    return PanelAt(panel.row - panel.row % blocking_.block_depth, column);
  }

  Lookahead PrefetcherOf(const Rect& panel, int64_t beats) const {
    if (panel.rows == 0) return {};
    return product_.b.From(panel.row, panel.column).Prefetcher(panel.rows, panel.columns, beats);
  }

  int64_t BlockDepthAt(int64_t depth) const {
    return std::min(blocking_.block_depth, product_.depth - depth);
  }

  void PackA(const Rect& first_panel) {
    const int64_t start = first_panel.row;
    const int64_t depth = BlockDepthAt(start);
    Lookahead ahead;
    if (start == 0)
      ahead = PrefetcherOf(first_panel, product_.rows * depth / simd::kElementsPerBeat);
    simd::WidenMatrix(product_.a.From(0, start), product_.rows, depth, packed_a_, a_pitch_, ahead);
    if (start + depth == product_.depth) return;
    const int64_t beats = micro_calls_ * depth / simd::kDepthPerBeat / 2 *
                          DivideUp(product_.columns, blocking_.panel_columns);
    next_a_ = product_.a.From(0, start + depth)
                  .Prefetcher(product_.rows, BlockDepthAt(start + depth), beats);
  }

  void PackB(const Rect& panel, int64_t width, Lookahead& ahead) const {
    // Stale values in the spare columns would do no harm, but subnormal ones would be slow.
    if (width > panel.columns) std::fill_n(packed_b_, panel.rows * width, 0.0F);
    simd::WidenMatrix(product_.b.From(panel.row, panel.column), panel.rows, panel.columns,
                      packed_b_, width, ahead);
  }

  // Rows are dealt out evenly, so that no call is left with too few to hide latency.
  void MultiplyPanel(simd::MicroProduct call, int64_t vectors, Lookahead& ahead) {
    const int64_t least = product_.rows / micro_calls_;
    const int64_t spare = product_.rows % micro_calls_;
    for (int64_t index = 0; index < micro_calls_; ++index) {
      const int64_t rows = least + (index < spare ? 1 : 0);
      micro_.kernels[vectors - 1][rows - 1](call, ahead.done() ? next_a_ : ahead);
      call.a += rows * call.a_pitch;
      call.c += rows * call.c_pitch;
    }
  }

  const Product product_;
  const Microkernels& micro_;
  const Blocking blocking_;
  const int64_t a_pitch_;
  const int64_t micro_calls_;
  float* packed_a_ = nullptr;
  float* packed_b_ = nullptr;
  Lookahead next_a_;  // gets the beats that `b` leaves over
};

// The result's rows are `pitch` floats apart, and are followed by as much free memory.
absl::StatusOr<float*> SumChains(const Product& product, int64_t pitch, const Microkernels& micro) {
  thread_local Scratch scratch;
  const int64_t floats = product.rows * pitch;
  HP_ASSIGN_OR_RETURN(float* total, scratch.Get<float>(2 * floats));
  for (int64_t start = 0; start < product.depth; start += kChainDepth) {
    HP_RETURN_IF_ERROR(ChainMultiplier(product.ChainAt(start), micro)
                           .Run(start == 0 ? total : total + floats, pitch));
    if (start == 0) continue;
    simd::FindOpKernel(Op::kAdd, simd::Form::kLanes, {})(total, total, total + floats, nullptr,
                                                         floats);
  }
  return total;
}

// Few columns leave vectors part empty, or too few sums to hide latency. But then the result must
// be transposed back, which only a deep product repays.
bool RunsBetterTransposed(const Product& product, const Microkernels& micro) {
  if (2 * product.columns <= micro.lanes) return product.rows > product.columns;
  const int64_t panel = micro.max_vectors * micro.lanes;
  return product.columns < panel && product.columns % (2 * micro.lanes) != 0 &&
         product.rows >= panel && product.depth >= 64;
}

}  // namespace

absl::StatusOr<Strip> Multiply(const Product& product) {
  const Microkernels& micro = simd::BestMicrokernels();
  const bool swaps = RunsBetterTransposed(product, micro);
  const Product computed = swaps ? Product{product.b.Transposed(), product.a.Transposed(),
                                           product.columns, product.rows, product.depth}
                                 : product;
  const int64_t pitch = RoundUp(computed.columns, micro.lanes);
  HP_ASSIGN_OR_RETURN(float* sums, SumChains(computed, pitch, micro));
  if (!swaps && (product.columns >= kNarrowRow || product.columns == pitch)) {
    return Strip{reinterpret_cast<std::byte*>(sums), pitch * kFloatBytes};
  }
  float* packed = sums + computed.rows * pitch;
  const simd::Matrix spaced{reinterpret_cast<const std::byte*>(sums), DType::kF32, pitch, 1};
  Lookahead none;
  simd::WidenMatrix(swaps ? spaced.Transposed() : spaced, product.rows, product.columns, packed,
                    product.columns, none);
  return Strip{reinterpret_cast<std::byte*>(packed), product.columns * kFloatBytes};
}

int64_t MaxTileElements() { return Caches().l2 * 2 / 5; }

int64_t PanelColumns() {
  const Microkernels& micro = simd::BestMicrokernels();
  return micro.max_vectors * micro.lanes;
}

}  // namespace halfpipe::cpu
