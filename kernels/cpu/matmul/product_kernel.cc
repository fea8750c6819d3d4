// Multiplies tile by tile with one Strategy, and runs the tape, as the epilogue, on each tile's
// sums while they are still in cache. If an operand is a concat, a tile is cut further at the
// seams.
#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/operand.h"
#include "kernels/cpu/matmul/product_tiles.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/cpu/matmul/symmetry.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

// The products of `count` consecutive matrices of two blocks, as far as the nearer seam along K.
Batch BatchOf(const Operand::Block& left, const Operand::Block& right, const Rect& area,
              int64_t count) {
  return {{left.matrix, right.matrix.Transposed(), area.rows, area.columns,
           std::min(left.depth, right.depth)},
          count,
          left.batch_stride,
          right.batch_stride};
}

// The step's matrices along its innermost batch axis, with no data. A concat is taken to be laid
// out like its largest part.
Batch ShapeOf(const LoopNest& nest, const Operand& left, const Operand& right, int64_t depth) {
  const size_t m = nest.shape.size() - 2;
  Batch shape = BatchOf(left.LargestPart(), right.LargestPart(),
                        {.rows = nest.shape[m], .columns = nest.shape[m + 1]},
                        m == 0 ? 1 : nest.shape[m - 1]);
  shape.first.depth = depth;
  return shape;
}

// Split-K. A small result has too few tiles to occupy the cores, and with an extreme K even the
// smallest tile would run too long.
bool ShouldSplitDepth(const LoopNest& nest, int64_t depth) {
  const bool is_small = nest.elements() <= 64 * 64 ||
                        std::max(nest.row_count(), nest.row_length()) <= kMostTriangleRows;
  return (is_small && depth >= 2 * kChainDepth) || depth > 16 * kChainDepth;
}

// If the depth is split, pass 0 leaves each chain's sums in the workspace, and pass 1 adds them in
// order. The strategy then sees the chains of one matrix as a batch.
class ProductKernel final : public Kernel {
 public:
  ProductKernel(const StepContext& context, const ProductStep& product)
      : nest_(context.nest),
        step_(product),
        tuning_(context.tuning),
        program_(CompileTape(context.plan, nest_,
                             {.supplied = nest_.InstructionsOf(Instruction::Kind::kReceive),
                              .roots = OutputsOf(nest_),
                              .is_epilogue = true})),
        left_(nest_, program_.walks, product.left, Operand::Side::kLeft),
        right_(nest_, program_.walks, product.right, Operand::Side::kRight),
        shape_(ShapeOf(nest_, left_, right_, product.depth)),
        splits_depth_(context.tuning.split_depth.value_or(ShouldSplitDepth(nest_, product.depth))),
        strategy_(
            ChooseStrategy(ShapeForStrategy(), context.most_share_rows, context.tuning.strategy)),
        symmetry_(Symmetry::Of(context, product)),
        tiling_(ChooseTiling()),
        plain_store_(PlainStore()) {}

  Needs needs() const override {
    return {.passes = splits_depth_ ? 2 : 1,
            .workspace_row_bytes = splits_depth_ ? chains_row_bytes() : 0,
            .good_rows = std::min(rows(), tiling_.good_rows),
            .row_multiple = nest_.shape.size() > 2 ? rows() : tiling_.row_step,
            .seconds = SecondsToMultiply(size(), nest_.row_count())};
  }

  std::string algorithm() const override {
    return absl::StrCat("strategy: ", strategy_.name(), splits_depth_ ? ", split along K" : "",
                        symmetry_ ? ", symmetric" : "");
  }

  int64_t footprint_bytes() const override { return kBytes<ProductKernel> + program_.heap_bytes(); }

  int64_t TileCount(const Share& share, int pass) const override {
    if (pass == 0) return Cut(share).size() * depth_parts();
    return symmetry_ ? Cut(share).size() : CutForAdding(share).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 1 && !symmetry_) return AddChains(share, CutForAdding(share)[tile]);
    const ProductTiles tiles = Cut(share);
    Rect whole = tiles[tile % tiles.size()];
    if (Mirrors(share)) whole = symmetry_->UpperPart(whole);
    if (whole.columns == 0) return absl::OkStatus();
    if (pass == 1) return AddChains(share, whole);
    const int64_t end = whole.row + whole.rows;
    for (Rect area = whole; area.row < end; area.row += area.rows) {
      area.rows = std::min(end - area.row, rows() - area.row % rows());
      const Operand::Block left = left_.At(*share.memory, area);
      Operand::Block right = right_.At(*share.memory, area);
      const int64_t count = std::min({BatchSizeAt(area, end), left.products, right.products});
      if (count > 1) {
        HP_ASSIGN_OR_RETURN(const Batch batch, Joined(share, area, count, left, right));
        area.rows *= count;
        HP_RETURN_IF_ERROR(Multiply(share, area, batch));
        continue;
      }
      area.rows = std::min(area.rows, left.lines);
      const int64_t end_column = area.column + area.columns;
      for (Rect part = area; part.column < end_column; part.column += part.columns) {
        if (part.column > area.column) right = right_.At(*share.memory, part);
        part.columns = std::min(end_column - part.column, right.lines);
        HP_RETURN_IF_ERROR(splits_depth_ ? MultiplyChains(share, part, tile / tiles.size())
                                         : Multiply(share, part, BatchOf(left, right, part, 1)));
      }
    }
    return absl::OkStatus();
  }

  std::optional<Multiplication> multiplication() const override {
    return Multiplication{&left_, &right_, 0, splits_depth_ ? 2 : 1, SecondsPerElement(program_)};
  }

  absl::Status TakeSums(const Share& share, const Rect& area, const Strip& sums) const override {
    return RunTape(program_, share, area, {&sums, 1});
  }

 private:
  // The size of one matrix of the batch.
  int64_t rows() const { return shape_.first.rows; }
  int64_t columns() const { return shape_.first.columns; }
  int64_t chains() const { return DivideUp(step_.depth, kChainDepth); }
  int64_t full_chains() const { return step_.depth / kChainDepth; }
  // How many tiles share the depth of one element.
  int64_t depth_parts() const {
    return splits_depth_ ? DivideUp(chains(), tiling_.most_products) : 1;
  }

  Batch ShapeForStrategy() const {
    Batch shape = shape_;
    if (splits_depth_)
      shape = Batch::OfChains(shape_.first, 0, std::max<int64_t>(full_chains(), 1));
    shape.is_gram = IsGram(nest_, step_);
    return shape;
  }

  Tiling ChooseTiling() const {
    Tiling tiling = strategy_.TilingFor(ShapeForStrategy());
    if (splits_depth_) tiling.least_products = 1;  // the batch is then of chains, not of matrices
    return symmetry_ ? symmetry_->Adjusted(tiling) : tiling;
  }

  bool Mirrors(const Share& share) const { return symmetry_ && symmetry_->HoldsFor(share); }

  absl::Status Finish(const Share& share, const Rect& area, const Strip& sums) const {
    HP_RETURN_IF_ERROR(TakeSums(share, area, sums));
    return Mirrors(share) ? symmetry_->Mirror(*this, share, area, sums) : absl::OkStatus();
  }

  ProductSize size() const {
    return {rows(), columns(), step_.depth, SecondsPerElement(program_), strategy_.costs()};
  }

  ProductTiles Cut(const Share& share) const {
    const int64_t tile_depth =
        splits_depth_ ? std::min(tiling_.most_products * kChainDepth, step_.depth) : step_.depth;
    return {size(), tile_depth, tiling_, share};
  }

  // From depth `k` to the next seam. `area` lies within one matrix, and crosses no other seam.
  Product ProductAt(const Share& share, const Rect& area, int64_t k) const {
    return BatchOf(left_.At(*share.memory, area, k), right_.At(*share.memory, area, k), area, 1)
        .first;
  }

  // How many whole matrices, from that of `area` on and before row `end`, go to the strategy at
  // once.
  int64_t BatchSizeAt(const Rect& area, int64_t end) const {
    constexpr int64_t kMostJoinedFloats = 1 << 18;
    if (splits_depth_ || area.rows < rows() || tiling_.most_products == 1) return 1;
    const int64_t left_in_axis = shape_.count - area.row / rows() % shape_.count;
    const int64_t count =
        std::min({tiling_.most_products, left_in_axis, (end - area.row) / rows()});
    if (!left_.has_inner_seams() && !right_.has_inner_seams()) return count;
    return std::min(count, kMostJoinedFloats / ((area.rows + area.columns) * step_.depth));
  }

  // Only small matrices come in batches. Cutting each at its seams would take longer than
  // multiplying it, so their parts are joined in scratch instead.
  absl::StatusOr<Batch> Joined(const Share& share, const Rect& area, int64_t count,
                               Operand::Block left, Operand::Block right) const {
    if (left_.has_inner_seams() || right_.has_inner_seams()) {
      thread_local Scratch scratch;
      const int64_t line_floats = count * step_.depth;
      HP_ASSIGN_OR_RETURN(float* room,
                          scratch.Get<float>((area.rows + area.columns) * line_floats));
      if (left_.has_inner_seams()) left = left_.Join(*share.memory, area, count, room);
      room += area.rows * line_floats;
      if (right_.has_inner_seams()) right = right_.Join(*share.memory, area, count, room);
    }
    return BatchOf(left, right, area, count);
  }

  // The strategy was chosen for row-major operands, and for the largest part of a concat. Another
  // part that it cannot run goes to the general one, which takes one product at a time, so this may
  // shorten the batch.
  const Strategy& StrategyFor(Batch& batch) const {
    // The strategies for batches pack their operands, from any layout.
    if (batch.count == 1 &&
        (batch.first.a.interleaved != nullptr || batch.first.b.interleaved != nullptr)) {
      return StrategyForLayouts(batch, tuning_.strategy);
    }
    if ((!left_.has_seams() && !right_.has_seams()) || strategy_.CanRun(batch)) return strategy_;
    batch.count = 1;
    return Panels(Orientation::kAsGiven);
  }

  // The sums from depth `begin`, where a chain starts, to `end`.
  absl::StatusOr<Strip> MultiplyAcrossSeams(const Share& share, const Rect& area, int64_t begin,
                                            int64_t end) const {
    absl::InlinedVector<Product, 4> pieces;
    for (int64_t k = begin; k < end; k += pieces.back().depth) {
      Product& piece = pieces.emplace_back(ProductAt(share, area, k));
      piece.depth = std::min(piece.depth, end - k);
    }
    return strategy_.MultiplyPieces(pieces);
  }

  // `area` has the rows of the whole batch.
  absl::Status Multiply(const Share& share, Rect area, const Batch& batch) const {
    if (batch.first.depth < step_.depth) {
      HP_ASSIGN_OR_RETURN(const Strip sums, MultiplyAcrossSeams(share, area, 0, step_.depth));
      return TakeSums(share, area, sums);
    }
    for (int64_t done = 0; done < batch.count; area.row += area.rows) {
      Batch next{batch[done], batch.count - done, batch.a_stride, batch.b_stride};
      const Strategy& strategy = StrategyFor(next);
      done += next.count;
      area.rows = next.count * batch.first.rows;
      const auto finish = [&](int64_t first, int64_t count, Strip sums) {
        return TakeSums(share, {area.row + first, count, area.column, area.columns}, sums);
      };
      const SumsSink sink = finish;
      Output output{.sink = Mirrors(share) ? nullptr : &sink};
      if (plain_store_ != nullptr && plain_store_->IsEvenOver(area) && !Mirrors(share)) {
        const Region region = share.memory->RegionOf(plain_store_->index);
        const Operation& store = program_.operations.front();
        output = {plain_store_->StripAt(region, area), plain_store_->dtype,
                  region.is_whole &&
                      (store.non_temporal || store.kind == Operation::Kind::kNonTemporalStore)};
      }
      HP_ASSIGN_OR_RETURN(const Strip sums, strategy.Multiply(next, output));
      if (sums.data != output.rows.data) HP_RETURN_IF_ERROR(Finish(share, area, sums));
    }
    return absl::OkStatus();
  }

  absl::Status MultiplyChains(const Share& share, const Rect& area, int64_t part) const {
    int64_t chain = part * tiling_.most_products;
    const int64_t end = std::min(chain + tiling_.most_products, chains());
    while (chain < end) {
      const int64_t begin_k = chain * kChainDepth;
      const int64_t end_k = std::min(begin_k + kChainDepth, step_.depth);
      const Product rest = ProductAt(share, area, begin_k);
      // Only full chains can be in a batch: neither a partial last one, nor one that a seam cuts.
      Batch batch =
          Batch::OfChains(rest, 0, std::clamp<int64_t>(rest.depth / kChainDepth, 1, end - chain));
      const Strategy& strategy = StrategyFor(batch);
      HP_ASSIGN_OR_RETURN(const Strip sums, begin_k + rest.depth < end_k
                                                ? MultiplyAcrossSeams(share, area, begin_k, end_k)
                                                : strategy.Multiply(batch, {}));
      const int64_t next = chain + batch.count;
      for (int64_t from = 0; chain < next; ++chain) {
        const Strip saved = ChainSums(share, area, chain);
        for (int64_t row = 0; row < area.rows; ++row) {
          std::memcpy(saved.Row(row), sums.Row(from++), area.columns * sizeof(float));
        }
      }
    }
    return absl::OkStatus();
  }

  int64_t chains_row_bytes() const { return chains() * columns() * int64_t{sizeof(float)}; }
  Strip ChainSums(const Share& share, const Rect& area, int64_t chain) const {
    const int64_t offset = (chain * columns() + area.column) * int64_t{sizeof(float)};
    return {share.workspace + (area.row - share.begin) * chains_row_bytes() + offset,
            chains_row_bytes()};
  }

  Grid CutForAdding(const Share& share) const {
    constexpr int64_t kAdditionsPerTile = 1 << 20;
    const int64_t elements = DivideUp(kAdditionsPerTile, chains());
    return {{share.begin, share.rows(), 0, columns()}, DivideUp(elements, columns()), elements};
  }

  absl::Status AddChains(const Share& share, const Rect& area) const {
    const simd::LaneKernel add = simd::FindOpKernel(Op::kAdd, simd::Form::kLanes, {});
    const Strip totals = ChainSums(share, area, 0);
    for (int64_t row = 0; row < area.rows; ++row) {
      for (int64_t chain = 1; chain < chains(); ++chain) {
        add(totals.Row(row), totals.Row(row), ChainSums(share, area, chain).Row(row), nullptr,
            area.columns);
      }
    }
    return Finish(share, area, totals);
  }

  // If the tape only stores the sums as floats in contiguous rows, returns that store's walk, and
  // otherwise null. The strategy may then write the result directly.
  const Walk* PlainStore() const {
    const Instruction& last = nest_.tape.back();
    if (nest_.tape.size() != 2 || last.kind != Instruction::Kind::kStore) return nullptr;
    const Walk& walk = program_.walks[last.argument];
    return IsFloat(walk.dtype) && walk.columns.Steps(1) ? &walk : nullptr;
  }

  const LoopNest& nest_;
  const ProductStep& step_;
  const Tuning& tuning_;
  const TapeProgram program_;
  const Operand left_;
  const Operand right_;
  const Batch shape_;
  const bool splits_depth_;
  const Strategy& strategy_;
  const std::optional<Symmetry> symmetry_;
  const Tiling tiling_;
  const Walk* const plain_store_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ProductStep& product) {
  return std::make_unique<ProductKernel>(context, product);
}

}  // namespace halfpipe::cpu
