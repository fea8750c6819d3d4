// Multiplies tile by tile with one Strategy, and runs the tape, as the epilogue, on each tile's
// sums while they are still in cache.
#include <algorithm>
#include <cstring>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/matmul/product_tiles.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

// The step's matrices along its innermost batch axis, with no data.
Batch ShapeOf(const StepContext& context, const ProductStep& product) {
  const LoopNest& nest = context.nest;
  const size_t n = nest.shape.size() - 1;
  const size_t m = n - 1;
  const Access& left = nest.accesses[product.left.access];
  const Access& right = nest.accesses[product.right.access];
  Batch shape{{.a = {nullptr, context.plan.buffers[left.buffer].dtype, left.layout.strides[m],
                     product.left.depth_stride},
               .b = {nullptr, context.plan.buffers[right.buffer].dtype, product.right.depth_stride,
                     right.layout.strides[n]},
               .rows = nest.shape[m],
               .columns = nest.shape[n],
               .depth = product.depth}};
  if (m == 0) return shape;
  return {shape.first, nest.shape[m - 1], left.layout.strides[m - 1], right.layout.strides[m - 1]};
}

// Split-K. A small result has too few tiles to occupy the cores, and with an extreme K even the
// smallest tile would run too long.
bool ShouldSplitDepth(const LoopNest& nest, int64_t depth) {
  return (nest.elements() <= 64 * 64 && depth >= 2 * kChainDepth) || depth > 16 * kChainDepth;
}

// If the depth is split, pass 0 leaves each chain's sums in the workspace, and pass 1 adds them in
// order. The strategy then sees the chains of one matrix as a batch.
class ProductKernel final : public Kernel {
 public:
  ProductKernel(const StepContext& context, const ProductStep& product)
      : nest_(context.nest),
        step_(product),
        shape_(ShapeOf(context, product)),
        splits_depth_(context.tuning.split_depth.value_or(ShouldSplitDepth(nest_, product.depth))),
        strategy_(
            ChooseStrategy(ShapeForStrategy(), context.most_share_rows, context.tuning.strategy)),
        tiling_(strategy_.TilingFor(ShapeForStrategy())),
        program_(CompileTape(context.plan, nest_,
                             {.supplied = nest_.InstructionsOf(Instruction::Kind::kReceive),
                              .roots = OutputsOf(nest_),
                              .is_epilogue = true})),
        plain_store_(PlainStoreOf(program_)) {}

  Needs needs() const override {
    return {.passes = splits_depth_ ? 2 : 1,
            .workspace_row_bytes = splits_depth_ ? chains_row_bytes() : 0,
            .good_rows = std::min(rows(), tiling_.most_rows),
            .row_multiple = nest_.shape.size() > 2 ? rows() : 1,
            .seconds = SecondsToMultiply(size(), nest_.row_count())};
  }

  std::string algorithm() const override {
    return absl::StrCat("strategy: ", strategy_.name(), splits_depth_ ? ", split along K" : "");
  }

  int64_t footprint_bytes() const override { return kBytes<ProductKernel> + program_.heap_bytes(); }

  int64_t TileCount(const Share& share, int pass) const override {
    return pass == 0 ? Cut(share).size() * depth_parts() : CutForAdding(share).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (pass == 1) return AddChains(share, CutForAdding(share)[tile]);
    const Rect whole = Cut(share)[tile / depth_parts()];
    const int64_t end = whole.row + whole.rows;
    for (Rect area = whole; area.row < end; area.row += area.rows) {
      area.rows = std::min(end - area.row, rows() - area.row % rows());
      const Product product = ProductAt(share, area);
      if (splits_depth_) {
        HP_RETURN_IF_ERROR(MultiplyChains(share, area, product, tile % depth_parts()));
        continue;
      }
      const int64_t count = area.rows == rows() ? BatchSizeAt(area.row, end) : 1;
      area.rows *= count;
      HP_RETURN_IF_ERROR(Multiply(share, area, {product, count, shape_.a_stride, shape_.b_stride}));
    }
    return absl::OkStatus();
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
    if (!splits_depth_) return shape_;
    return Batch::OfChains(shape_.first, 0, std::max<int64_t>(full_chains(), 1));
  }

  ProductSize size() const {
    return {rows(), columns(), step_.depth, SecondsPerElement(program_), strategy_.costs()};
  }

  ProductTiles Cut(const Share& share) const {
    const int64_t tile_depth =
        splits_depth_ ? std::min(tiling_.most_products * kChainDepth, step_.depth) : step_.depth;
    Tiling tiling = tiling_;
    if (splits_depth_) tiling.least_products = 1;  // the batch is then of chains, not of matrices
    return {size(), tile_depth, tiling, share};
  }

  // `area` lies within one matrix.
  Product ProductAt(const Share& share, const Rect& area) const {
    const auto address = [&](const ProductStep::Factor& factor) {
      const Walk& walk = program_.walks[factor.access];
      return walk.Address(share.memory->RegionOf(walk.access->buffer),
                          walk.OffsetAt(area.row, area.column));
    };
    Product product = shape_.first;
    product.a.data = address(step_.left);
    product.b.data = address(step_.right);
    product.rows = area.rows;
    product.columns = area.columns;
    return product;
  }

  // How many whole matrices from `row` on, and before row `end`, go to the strategy at once.
  int64_t BatchSizeAt(int64_t row, int64_t end) const {
    const int64_t left_in_axis = shape_.count - row / rows() % shape_.count;
    return std::min({tiling_.most_products, left_in_axis, (end - row) / rows()});
  }

  absl::Status Multiply(const Share& share, const Rect& area, const Batch& batch) const {
    Strip output;
    if (plain_store_ != nullptr && batch.count == 1) {
      output = plain_store_->StripAt(share.memory->RegionOf(plain_store_->access->buffer), area);
    }
    HP_ASSIGN_OR_RETURN(const Strip sums, strategy_.Multiply(batch, output));
    return sums.data == output.data ? absl::OkStatus() : RunEpilogue(share, area, sums);
  }

  absl::Status MultiplyChains(const Share& share, const Rect& area, const Product& product,
                              int64_t part) const {
    int64_t chain = part * tiling_.most_products;
    const int64_t end = std::min(chain + tiling_.most_products, chains());
    while (chain < end) {
      // A partial last chain has another depth, so it cannot be in a batch with the full ones.
      const int64_t next = std::clamp(full_chains(), chain + 1, end);
      HP_ASSIGN_OR_RETURN(const Strip sums,
                          strategy_.Multiply(Batch::OfChains(product, chain, next), {}));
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
    return RunEpilogue(share, area, totals);
  }

  absl::Status RunEpilogue(const Share& share, const Rect& area, const Strip& sums) const {
    return RunTape(program_, share, area, {&sums, 1});
  }

  // If the tape only stores the f32 sums in contiguous rows, returns that store's walk, and
  // otherwise null. The strategy may then write the result directly.
  static const Walk* PlainStoreOf(const TapeProgram& program) {
    if (program.operations.size() != 1) return nullptr;
    const Operation& only = program.operations[0];
    if (only.kind != Operation::Kind::kScatter) return nullptr;
    const Walk& walk = program.walks[only.walk];
    const bool is_sums = program.locations[only.locations[1]].kind == Location::Kind::kSupplied;
    return is_sums && walk.columns.Steps(1) ? &walk : nullptr;
  }

  const LoopNest& nest_;
  const ProductStep& step_;
  const Batch shape_;
  const bool splits_depth_;
  const Strategy& strategy_;
  const Tiling tiling_;
  const TapeProgram program_;
  const Walk* const plain_store_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ProductStep& product) {
  return std::make_unique<ProductKernel>(context, product);
}

}  // namespace halfpipe::cpu
