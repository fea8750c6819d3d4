// Neither operand is ever packed whole. A block of `a` is packed into L2, and `b` passes by it one
// packed panel at a time, while the next panel is prefetched. So weights are held once, as they
// came, and are read from memory at their own size.
#include "kernels/cpu/matmul/panels.h"

#include <unistd.h>

#include <algorithm>

#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/packing.h"
#include "kernels/cpu/matmul/row_groups.h"
#include "kernels/cpu/matmul/streaming.h"
#include "kernels/cpu/tape/tape_program.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

using simd::Microkernels;
using simd::Prefetcher;

constexpr int64_t kFloatBytes = sizeof(float);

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

Blocking BlockingFor(const Product& product, const Microkernels& micro, int64_t depth_per_word) {
  constexpr int64_t kDepthStep = 32;  // a cache line of 16-bit elements
  constexpr int64_t kFewRows = 40;
  constexpr int64_t kGoodDepth = 512;
  const int64_t width = std::min(PanelColumns(), RoundUp(product.columns, micro.lanes));
  const bool has_few_rows = product.rows <= kFewRows;
  if (has_few_rows && product.b.column_stride == 1 && product.columns > width) {
    // Memory is the limit, and it is quickest along a few rows of `b` at a time.
    return {width, 2 * kDepthStep, 2 * kDepthStep};
  }
  // A block of `a` takes a quarter of L2. A panel fills quickest within half of L1, but with many
  // rows that counts for less than how often their sums are loaded and stored.
  const int64_t block_depth = Caches().l2 / 4 / product.rows * depth_per_word;
  int64_t most_depth = Caches().l1 / 2 / width * depth_per_word;
  if (!has_few_rows) {
    most_depth = std::max(most_depth, std::min(kGoodDepth * depth_per_word, block_depth));
  }
  const int64_t depth = EvenPart(product.depth, most_depth / kDepthStep * kDepthStep, kDepthStep);
  const int64_t panels = std::max<int64_t>(block_depth / depth, 1);
  return {width, depth, EvenPart(product.depth, panels * depth, depth)};
}

// Computes one chain of each element. A panel is a Rect of `b`.
template <class Packing>
class ChainMultiplier {
 public:
  ChainMultiplier(const Product& product, const Microkernels& micro)
      : product_(product),
        micro_(micro),
        blocking_(BlockingFor(product, micro, Packing::kDepthPerWord)),
        a_pitch_(OddLinesOf(WordsOf(blocking_.block_depth))),
        groups_(product.rows) {}

  // Returns false, with the sums unfinished, on meeting elements that the packing cannot hold.
  absl::StatusOr<bool> Run(float* sums, int64_t pitch) {
    const int64_t a_floats = product_.rows * a_pitch_;
    const int64_t b_floats = blocking_.panel_columns * WordsOf(blocking_.panel_depth);
    HP_ASSIGN_OR_RETURN(packed_a_, PackingRoom(a_floats + b_floats));
    float* packed_b = packed_a_ + a_floats;
    const Microkernels::ByVectors& kernels = Packing::Kernels(micro_);

    Rect panel = PanelAt(0, 0);
    while (panel.rows > 0) {
      const int64_t depth_in_block = panel.row % blocking_.block_depth;
      if (depth_in_block == 0 && panel.column == 0 && !PackA(panel)) return false;
      const Rect next = After(panel);
      const int64_t words = WordsOf(panel.rows);
      Prefetcher ahead = PrefetcherOf(next, words * panel.columns / simd::kElementsPerTick +
                                                groups_.size() * (words / simd::kDepthPerTick));
      const int64_t vectors = DivideUp(panel.columns, micro_.lanes);
      if (!Packing::PackB(product_.b.From(panel.row, panel.column), panel.rows, panel.columns,
                          packed_b, vectors * micro_.lanes, ahead)) {
        return false;
      }
      const simd::MicroProduct whole{.a = packed_a_ + WordsOf(depth_in_block),
                                     .a_pitch = a_pitch_,
                                     .b = packed_b,
                                     .depth = words,
                                     .c = sums + panel.column,
                                     .c_pitch = pitch,
                                     .starts_chain = panel.row == 0};
      groups_.ForEach(whole, [&](const simd::MicroProduct& part, int64_t rows) {
        kernels[vectors - 1][rows - 1](part, ahead.done() ? next_a_ : ahead);
      });
      panel = next;
    }
    return true;
  }

 private:
  static int64_t WordsOf(int64_t depth) { return DivideUp(depth, Packing::kDepthPerWord); }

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
    if (!Packing::PackA(product_.a.From(0, start), product_.rows, depth, packed_a_, a_pitch_,
                        ahead)) {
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
  const Blocking blocking_;
  const int64_t a_pitch_;
  const RowGroups groups_;
  float* packed_a_ = nullptr;
  Prefetcher next_a_;  // gets the ticks that `b` leaves over
};

absl::Status MultiplyChain(Product product, const Microkernels& micro, float* sums, int64_t pitch) {
  HP_ASSIGN_OR_RETURN(const int64_t done, MultiplyInPlace(product, sums, pitch));
  if (done == product.columns) return absl::OkStatus();
  product.b = product.b.From(0, done);
  product.columns -= done;
  if (micro.on_pairs != nullptr && product.a.dtype == DType::kBf16 &&
      product.b.dtype == DType::kBf16) {
    HP_ASSIGN_OR_RETURN(const bool suits,
                        ChainMultiplier<Paired>(product, micro).Run(sums + done, pitch));
    if (suits) return absl::OkStatus();
  }
  return ChainMultiplier<Widened>(product, micro).Run(sums + done, pitch).status();
}

// The result's rows are `pitch` floats apart, and are followed by as much free memory.
absl::StatusOr<float*> SumChains(const Product& product, int64_t pitch, const Microkernels& micro) {
  thread_local Scratch scratch;
  const int64_t floats = product.rows * pitch;
  HP_ASSIGN_OR_RETURN(float* total, scratch.Get<float>(2 * floats));
  for (int64_t start = 0; start < product.depth; start += kChainDepth) {
    HP_RETURN_IF_ERROR(
        MultiplyChain(product.ChainAt(start), micro, start == 0 ? total : total + floats, pitch));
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
  const int64_t panel = PanelColumns();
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
  const simd::Matrix spaced = simd::MatrixOfFloats(sums, pitch);
  Prefetcher none;
  simd::WidenMatrix(swaps ? spaced.Transposed() : spaced, product.rows, product.columns, packed,
                    product.columns, none);
  return Strip{reinterpret_cast<std::byte*>(packed), product.columns * kFloatBytes};
}

absl::StatusOr<bool> MultiplyInto(const Product& product, Strip to) {
  constexpr int64_t kPageBytes = 4096;  // rows that are whole pages apart evict each other
  const Microkernels& micro = simd::BestMicrokernels();
  if (product.depth > kChainDepth || product.columns % micro.lanes != 0 ||
      to.pitch % kPageBytes == 0 || RunsBetterTransposed(product, micro)) {
    return false;
  }
  HP_RETURN_IF_ERROR(
      MultiplyChain(product, micro, reinterpret_cast<float*>(to.data), to.pitch / kFloatBytes));
  return true;
}

absl::StatusOr<float*> PackingRoom(int64_t floats) {
  thread_local Scratch scratch;
  return scratch.Get<float>(floats);
}

int64_t MaxTileElements() { return Caches().l2 * 2 / 5; }

int64_t PanelColumns() {
  const Microkernels& micro = simd::BestMicrokernels();
  return micro.max_vectors * micro.lanes;
}

}  // namespace halfpipe::cpu
