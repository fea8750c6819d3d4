// Multiplies tile by tile, and runs the tape on each while the sums are still in cache.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/matmul/dots.h"
#include "kernels/cpu/matmul/panels.h"
#include "kernels/cpu/matmul/product_tiles.h"
#include "kernels/cpu/matmul/small_batch.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

class ProductKernel final : public Kernel {
 public:
  ProductKernel(const Plan& plan, const Step& step)
      : step_(step),
        matrix_rows_(step.shape[step.shape.size() - 2]),
        columns_(step.shape.back()),
        depth_(step.depth()),
        program_(CompileTape(plan, step,
                             {InstructionsOf(step, Kind::kProduct),
                              InstructionsOf(step, step.top_k > 0 ? Kind::kTopK : Kind::kStore)})) {
    if (step.top_k > 0) {
      ranking_ = MakeRanking(step, program_);
      passes_.push_back(kClearRanking);
    }
    // A result with few elements has no other work to share out, and an extreme depth would make
    // even the smallest tile too long.
    const bool few_sums = ElementCount(step.shape) <= 64 * 64 && depth_ >= 2 * kChainDepth;
    if (few_sums || depth_ > 16 * kChainDepth) chains_ = DivideUp(depth_, kChainDepth);
    // A matrix of very few sums cannot fill vectors, but its chains side by side can.
    if (matrix_rows_ * columns_ <= 4) tile_chains_ = 32;
    passes_.push_back(kMultiply);
    if (chains_ > 1) passes_.push_back(kAddChains);
    for (int pass = 1; ranking_ && pass <= ranking_->closing_passes(); ++pass)
      passes_.push_back(pass);
  }

  Needs needs() const override {
    return {.passes = static_cast<int>(passes_.size()),
            .workspace_row_bytes = ranking_row_bytes() + (chains_ > 1 ? chains_row_bytes() : 0),
            .good_rows = std::min(matrix_rows_, kMaxTileRows),
            .seconds = SecondsToMultiply(size(), step_.row_count())};
  }

  int64_t footprint_bytes() const override {
    return kBytes<ProductKernel> + program_.heap_bytes() + HeapBytes(passes_) +
           (ranking_ ? Ranking::kMostBytes : 0);
  }

  int64_t TileCount(const Share& share, int pass) const override {
    if (passes_[pass] == kMultiply) return Cut(share).size() * chain_groups();
    if (passes_[pass] == kAddChains) return CutForAdding(share).size();
    return ranking_->TileCount(share, passes_[pass]);
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (passes_[pass] == kMultiply) return MultiplyTile(share, tile);
    if (passes_[pass] == kAddChains) return AddChains(share, CutForAdding(share)[tile]);
    return ranking_->RunTile(share, passes_[pass], tile);
  }

 private:
  // From 0 on, passes are the ranking's.
  enum Pass : int { kMultiply = -2, kAddChains = -1, kClearRanking = 0 };

  ProductSize size() const { return {matrix_rows_, columns_, depth_, SecondsPerElement(program_)}; }

  ProductTiles Cut(const Share& share) const {
    const int64_t tile_depth = chains_ > 1 ? std::min(tile_chains_ * kChainDepth, depth_) : depth_;
    return {size(), tile_depth, share};
  }

  simd::Matrix Factor(const Share& share, int access, const Rect& area) const {
    const Walk& walk = program_.walks[access];
    const std::byte* first = walk.Address(share.memory->RegionOf(walk.access->buffer),
                                          walk.OffsetAt(area.row, area.column));
    if (access == step_.product.right) {
      return {first, walk.dtype, walk.access->extra_stride, walk.columns.stride()};
    }
    return {first, walk.dtype, walk.access->layout.strides[step_.shape.size() - 2],
            walk.access->extra_stride};
  }

  Product ProductAt(const Share& share, const Rect& area) const {
    return {Factor(share, step_.product.left, area), Factor(share, step_.product.right, area),
            area.rows, area.columns, depth_};
  }

  // The small whole matrices from `area` on that are evenly spaced, up to row `end`.
  Batch BatchAt(const Share& share, const Rect& area, int64_t end) const {
    if (step_.shape.size() < 3 || area.rows < matrix_rows_) return {};
    const size_t axis = step_.shape.size() - 3;
    const auto stride = [&](int access) { return step_.accesses[access].layout.strides[axis]; };
    const Product first = ProductAt(share, area);
    const int64_t in_axis = step_.shape[axis] - area.row / matrix_rows_ % step_.shape[axis];
    return {first, std::min({MostInBatch(first), in_axis, (end - area.row) / matrix_rows_}),
            stride(step_.product.left), stride(step_.product.right)};
  }

  int64_t chain_groups() const { return DivideUp(chains_, tile_chains_); }

  absl::Status MultiplyTile(const Share& share, int64_t tile) const {
    Rect area = Cut(share)[tile / chain_groups()];
    const int64_t end = area.row + area.rows;
    if (matrix_rows_ * columns_ == 1 && depth_ <= kChainDepth && step_.shape.size() == 3) {
      return MultiplyBatchOfDots(share, area);
    }
    for (; area.row < end; area.row += area.rows) {
      area.rows = std::min(end - area.row, matrix_rows_ - area.row % matrix_rows_);
      if (const Batch batch = BatchAt(share, area, end); batch.count > 1) {
        area.rows *= batch.count;
        HP_ASSIGN_OR_RETURN(const Strip sums, MultiplyBatch(batch));
        HP_RETURN_IF_ERROR(Finish(share, area, sums));
      } else if (chains_ > 1) {
        HP_RETURN_IF_ERROR(MultiplyChains(share, area, tile % chain_groups() * tile_chains_));
      } else {
        HP_RETURN_IF_ERROR(MultiplyMatrix(share, area));
      }
    }
    return absl::OkStatus();
  }

  // The walk through which the tape stores the sums as they are, if it does nothing else.
  const Walk* PlainStore() const {
    if (ranking_ || program_.operations.size() != 1) return nullptr;
    const Operation& only = program_.operations[0];
    if (only.kind != Operation::Kind::kScatter) return nullptr;
    const Walk& walk = program_.walks[only.walk];
    const bool is_sums = program_.locations[only.locations[1]].kind == Location::Kind::kGiven;
    return is_sums && walk.columns.Steps(1) ? &walk : nullptr;
  }

  absl::Status MultiplyMatrix(const Share& share, const Rect& area) const {
    const Product product = ProductAt(share, area);
    if (const Walk* store = PlainStore()) {
      const Strip to = store->StripAt(share.memory->RegionOf(store->access->buffer), area);
      HP_ASSIGN_OR_RETURN(const bool done, MultiplyInto(product, to));
      if (done) return absl::OkStatus();
    }
    HP_ASSIGN_OR_RETURN(const Strip sums, Multiply(product));
    return Finish(share, area, sums);
  }

  absl::Status MultiplyBatchOfDots(const Share& share, const Rect& area) const {
    Product dots = ProductAt(share, area);
    dots.a.row_stride = program_.walks[step_.product.left].rows.stride();
    dots.b.column_stride = program_.walks[step_.product.right].rows.stride();
    HP_ASSIGN_OR_RETURN(float* sums, DotProducts(dots.a, dots.b, area.rows, depth_));
    return Finish(share, area, {reinterpret_cast<std::byte*>(sums), sizeof(float)});
  }

  // Saves the sums of a tile's chains, from `first` on.
  absl::Status MultiplyChains(const Share& share, const Rect& area, int64_t first) const {
    const Product product = ProductAt(share, area);
    const int64_t end = std::min(first + tile_chains_, chains_);
    const int64_t whole = std::min(end, depth_ / kChainDepth) - first;
    const int64_t side_by_side = whole >= 8 ? whole : 0;
    for (int64_t index = 0; side_by_side > 0 && index < area.rows * area.columns; ++index) {
      const int64_t row = index / area.columns;
      const int64_t column = index % area.columns;
      simd::Matrix a = product.a.From(row, first * kChainDepth);
      simd::Matrix b = product.b.From(first * kChainDepth, column);
      a.row_stride = a.column_stride * kChainDepth;
      b.column_stride = b.row_stride * kChainDepth;
      HP_ASSIGN_OR_RETURN(const float* sums, DotProducts(a, b, side_by_side, kChainDepth));
      for (int64_t chain = 0; chain < side_by_side; ++chain) {
        reinterpret_cast<float*>(ChainSums(share, area, first + chain).Row(row))[column] =
            sums[chain];
      }
    }
    for (int64_t chain = first + side_by_side; chain < end; ++chain) {
      HP_ASSIGN_OR_RETURN(const Strip sums, Multiply(product.ChainAt(chain * kChainDepth)));
      const Strip saved = ChainSums(share, area, chain);
      for (int64_t row = 0; row < area.rows; ++row) {
        std::memcpy(saved.Row(row), sums.Row(row), area.columns * sizeof(float));
      }
    }
    return absl::OkStatus();
  }

  // Split chains leave their sums in the workspace, after the ranking.
  int64_t ranking_row_bytes() const { return ranking_ ? ranking_->workspace_row_bytes() : 0; }
  int64_t chains_row_bytes() const { return chains_ * columns_ * int64_t{sizeof(float)}; }
  Strip ChainSums(const Share& share, const Rect& area, int64_t chain) const {
    const int64_t offset = (chain * columns_ + area.column) * int64_t{sizeof(float)};
    return {share.workspace + share.rows() * ranking_row_bytes() +
                (area.row - share.begin) * chains_row_bytes() + offset,
            chains_row_bytes()};
  }

  Grid CutForAdding(const Share& share) const {
    const int64_t elements = DivideUp(1 << 20, chains_);
    return {{share.begin, share.rows(), 0, columns_}, DivideUp(elements, columns_), elements};
  }

  absl::Status AddChains(const Share& share, const Rect& area) const {
    const simd::LaneKernel add = simd::FindOpKernel(Op::kAdd, simd::Form::kLanes, {});
    const Strip totals = ChainSums(share, area, 0);
    for (int64_t row = 0; row < area.rows; ++row) {
      for (int64_t chain = 1; chain < chains_; ++chain) {
        add(totals.Row(row), totals.Row(row), ChainSums(share, area, chain).Row(row), nullptr,
            area.columns);
      }
    }
    return Finish(share, area, totals);
  }

  absl::Status Finish(const Share& share, const Rect& area, const Strip& sums) const {
    return RunTape(program_, *share.memory, area, {&sums, 1},
                   [&](const Rect& block, int, Strip lanes) {
                     if (ranking_) ranking_->Offer(share, block, lanes);
                   });
  }

  const Step& step_;
  const int64_t matrix_rows_;
  const int64_t columns_;
  const int64_t depth_;
  const TapeProgram program_;
  std::unique_ptr<Ranking> ranking_;
  int64_t chains_ = 1;  // if they are split among tiles
  int64_t tile_chains_ = 1;
  std::vector<int> passes_;
};

}  // namespace

std::unique_ptr<Kernel> MakeProductKernel(const Plan& plan, const Step& step) {
  return std::make_unique<ProductKernel>(plan, step);
}

}  // namespace halfpipe::cpu
