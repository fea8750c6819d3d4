#include "kernels/cpu/matmul/strategies/chained_strategy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/tape/tape_program.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

// A product with few columns leaves vectors partly empty, or has too few accumulators to hide the
// latency of a multiply-add. Computing its transpose avoids that, but the result must be transposed
// back, which pays off only if K is large enough.
bool RunsBetterTransposed(const Product& product) {
  const int64_t lanes = simd::BestMicrokernels().lanes;
  if (2 * product.columns <= lanes) return product.rows > product.columns;
  const int64_t panel = PanelColumns();
  // Interleaved rows are stored transposed already.
  if (product.a.interleaved != nullptr && product.columns < panel && product.rows >= panel)
    return true;
  return product.columns < panel && product.columns % (2 * lanes) != 0 && product.rows >= panel &&
         product.depth >= 64;
}

}  // namespace

std::string ChainedStrategy::name() const {
  return absl::StrCat(base_name(), transposed_ ? ", transposed" : "");
}

Product ChainedStrategy::Oriented(const Product& product) const {
  return transposed_ ? product.Transposed() : product;
}

Product ChainedStrategy::FirstChainOf(const Batch& shape) const {
  return Oriented(shape.first).ChainAt(0);
}

bool ChainedStrategy::CanRun(const Batch& shape) const { return CanRunChain(FirstChainOf(shape)); }

bool ChainedStrategy::IsFastFor(const Batch& shape) const {
  return !IsBatchOfSmallProducts(shape) && (!transposed_ || RunsBetterTransposed(shape.first)) &&
         IsFastForChain(FirstChainOf(shape));
}

Tiling ChainedStrategy::TilingFor(const Batch& shape) const {
  // Few rows times `w.T` make few tiles, which must be equal, and need only whole groups of
  // columns.
  constexpr int64_t kFewRows = 32;
  const Product chain = FirstChainOf(shape);
  Tiling tiling = PanelTiling();
  if (chain.rows <= kFewRows && chain.b.row_stride == 1) tiling.column_step = Interleaving::kRows;
  // Few rows times `w` are bound by memory, which is faster the longer the runs of `w` are.
  constexpr int64_t kRunBytes = 4 << 10;
  if (chain.rows <= kFewRows && chain.b.column_stride == 1) {
    const int64_t run = kRunBytes / SizeOf(chain.b.dtype);
    if (transposed_) tiling.most_rows = tiling.good_rows = run;
    if (!transposed_) tiling.good_columns = run;
  }
  // Transposed, a tile's rows are the microkernel's columns.
  if (transposed_) tiling.row_step = tiling.column_step;
  return tiling;
}

bool ChainedStrategy::CanWriteTo(const Product& product, Output output) const {
  // Rows that are whole pages apart fall in the same cache sets, and evict each other. That matters
  // if they are read again, for many panels along K.
  constexpr int64_t kPageBytes = 4096;
  constexpr int64_t kFewPanelsDepth = 1024;
  return output.rows.data != nullptr && output.dtype == DType::kF32 && !transposed_ &&
         product.depth <= kChainDepth && product.columns % simd::BestMicrokernels().lanes == 0 &&
         (output.rows.pitch % kPageBytes != 0 || product.depth <= kFewPanelsDepth);
}

// Returns the sums as they are computed, in rows `pitch` floats apart. A free area of the same size
// follows them.
absl::StatusOr<float*> ChainedStrategy::SumChains(std::span<const Product> pieces,
                                                  int64_t pitch) const {
  thread_local Scratch scratch;
  const int64_t floats = Oriented(pieces.front()).rows * pitch;
  HP_ASSIGN_OR_RETURN(float* total, scratch.Get<float>(2 * floats));
  int64_t done = 0;  // of K
  for (const Product& piece : pieces) {
    for (int64_t first = 0; first < piece.depth;) {
      Product chain = Oriented(piece).ChainAt(first);
      chain.depth = std::min(chain.depth, kChainDepth - done % kChainDepth);
      float* sums = done < kChainDepth ? total : total + floats;
      const auto start = done % kChainDepth == 0 ? ChainStart::kFromZero : ChainStart::kFromSums;
      HP_RETURN_IF_ERROR(pieces.size() == 1 || CanRunChain(chain)
                             ? MultiplyChain(chain, sums, pitch, start)
                             : MultiplyByPanels(chain, sums, pitch, start));
      first += chain.depth;
      done += chain.depth;
      const bool is_last = &piece == &pieces.back() && first == piece.depth;
      if (sums == total || (done % kChainDepth != 0 && !is_last)) continue;
      simd::FindOpKernel(Op::kAdd, simd::Form::kLanes, {})(total, total, sums, nullptr, floats);
    }
  }
  return total;
}

absl::StatusOr<Strip> ChainedStrategy::Multiply(const Batch& batch, Output output) const {
  HP_DCHECK(batch.count == 1);
  if (!CanWriteTo(batch.first, output)) return MultiplyPieces({&batch.first, 1});
  HP_RETURN_IF_ERROR(MultiplyChain(batch.first, reinterpret_cast<float*>(output.rows.data),
                                   output.rows.pitch / int64_t{sizeof(float)},
                                   ChainStart::kFromZero));
  return output.rows;
}

absl::StatusOr<Strip> ChainedStrategy::MultiplyPieces(std::span<const Product> pieces) const {
  const Product& product = pieces.front();
  const Product computed = Oriented(product);
  const int64_t pitch = RoundUp(computed.columns, simd::BestMicrokernels().lanes);
  HP_ASSIGN_OR_RETURN(float* sums, SumChains(pieces, pitch));
  if (!transposed_ && (product.columns >= kNarrowRow || product.columns == pitch)) {
    return StripOfFloats(sums, pitch);
  }
  float* dense = sums + computed.rows * pitch;
  const simd::Matrix padded = simd::MatrixOfFloats(sums, pitch);
  simd::Prefetcher none;
  simd::WidenMatrix(transposed_ ? padded.Transposed() : padded, product.rows, product.columns,
                    dense, product.columns, none);
  return StripOfFloats(dense, product.columns);
}

}  // namespace halfpipe::cpu
