// Cuts a product into tiles, and runs its tape on each while the sums are still in cache.
#include <algorithm>
#include <cstring>
#include <optional>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/ranking.h"
#include "kernels/cpu/tape_machine.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

// Work is counted in multiply-adds. Fetching and widening an element of `b` costs about as much as
// this many, and so does starting on each matrix of a batch.
constexpr int64_t kFetchWork = 10;
constexpr int64_t kMatrixWork = 10'000;
constexpr int64_t kLeastTileWork = 300'000;
constexpr int64_t kMostTileWork = 300'000'000;
constexpr double kSecondsPerWork = 2e-11;

// Rows of the step, in groups that each lie within one matrix of the batch or hold whole ones.
struct RowGroups {
  int64_t origin = 0;
  int64_t period = 1;  // groups start afresh after this many rows
  int64_t rows = 1;

  int64_t per_period() const { return DivideUp(period, rows); }
  int64_t GroupOf(int64_t row) const {
    return (row - origin) / period * per_period() + (row - origin) % period / rows;
  }
  int64_t StartOf(int64_t group) const {
    return origin + group / per_period() * period + group % per_period() * rows;
  }
};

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
      ranking_.emplace(step, program_);
      passes_.push_back(Pass::kClearRanking);
    }
    // A result with few elements has no other work to share out, and an extreme depth would make
    // even the smallest tile too long.
    const bool few_sums = ElementCount(step.shape) <= 64 * 64 && depth_ >= 2 * kChainDepth;
    if (few_sums || depth_ > 16 * kChainDepth) chains_ = DivideUp(depth_, kChainDepth);
    passes_.push_back(Pass::kMultiply);
    if (chains_ > 1) passes_.push_back(Pass::kAddChains);
    if (ranking_) passes_.push_back(Pass::kStoreRanking);
  }

  Needs needs() const override {
    const double work = (1 + static_cast<double>(kFetchWork) / static_cast<double>(matrix_rows_)) *
                        static_cast<double>(depth_);
    return {.passes = static_cast<int>(passes_.size()),
            .workspace_row_bytes = ranking_row_bytes() + (chains_ > 1 ? chains_row_bytes() : 0),
            .good_rows = std::min(matrix_rows_, kMaxTileRows),
            .seconds = (work * kSecondsPerWork + SecondsPerElement(program_)) *
                       static_cast<double>(ElementCount(step_.shape))};
  }

  int64_t TileCount(const Share& share, int pass) const override {
    if (passes_[pass] == Pass::kMultiply) return Cut(share).size() * chains_;
    if (passes_[pass] == Pass::kAddChains) return CutForAdding(share).size();
    return ranking_ ? ranking_->TileCount(share) : 0;
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (passes_[pass] == Pass::kMultiply) return MultiplyTile(share, tile / chains_, tile % chains_);
    if (passes_[pass] == Pass::kAddChains) return AddChains(share, CutForAdding(share)[tile]);
    if (ranking_ && pass == 0) ranking_->Clear(share, tile);
    if (ranking_ && pass > 0) ranking_->Store(share, tile);
    return absl::OkStatus();
  }

 private:
  enum class Pass : uint8_t { kClearRanking, kMultiply, kAddChains, kStoreRanking };

  // A grid whose rows are groups.
  struct Tiles : Grid {
    RowGroups groups;
  };

  Tiles Cut(const Share& share) const {
    const int64_t depth = chains_ > 1 ? kChainDepth : depth_;
    const int64_t panel = PanelColumns();
    const int64_t rows = std::min(matrix_rows_, share.rows());
    const int64_t width = std::min(panel, columns_);
    const double total = static_cast<double>(share.rows() + DivideUp(share.rows(), rows) * kFetchWork) *
                         static_cast<double>(columns_) * static_cast<double>(depth_);
    const auto work = static_cast<int64_t>(
        std::clamp<double>(total / share.workers, kLeastTileWork, kMostTileWork));

    // Columns are cut first, down to one panel, since each tile fetches its own part of `b`.
    const int64_t most_rows = std::clamp<int64_t>(work / depth / width, 16, kMaxTileRows);
    RowGroups groups{.period = matrix_rows_, .rows = EvenPart(rows, most_rows)};
    if (share.begin / matrix_rows_ == (share.end - 1) / matrix_rows_) groups.origin = share.begin;
    const int64_t column_work = (groups.rows + kFetchWork) * depth;
    const int64_t most_columns = std::min(DivideUp(work, column_work), MaxTileElements() / groups.rows);
    if (groups.rows == matrix_rows_) {
      groups.rows *= std::max<int64_t>(work / (column_work * columns_ + kMatrixWork), 1);
      groups.period = groups.rows;
    }
    const int64_t first = groups.GroupOf(share.begin);
    return {{{first, groups.GroupOf(share.end - 1) + 1 - first, 0, columns_}, 1,
             EvenPart(columns_, most_columns, panel)},
            groups};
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

  absl::Status MultiplyTile(const Share& share, int64_t tile, int64_t chain) const {
    const Tiles tiles = Cut(share);
    Rect area = tiles[tile];
    const int64_t end = std::min(tiles.groups.StartOf(area.row + 1), share.end);
    const int64_t start = chain * kChainDepth;
    const int64_t depth = chains_ > 1 ? std::min(kChainDepth, depth_ - start) : depth_;
    for (area.row = std::max(tiles.groups.StartOf(area.row), share.begin); area.row < end;
         area.row += area.rows) {
      area.rows = std::min(end - area.row, matrix_rows_ - area.row % matrix_rows_);
      HP_ASSIGN_OR_RETURN(const Strip sums,
                          Multiply({Factor(share, step_.product.left, area).From(0, start),
                                    Factor(share, step_.product.right, area).From(start, 0),
                                    area.rows, area.columns, depth}));
      if (chains_ == 1) {
        HP_RETURN_IF_ERROR(Finish(share, area, sums));
        continue;
      }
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
    return RunTape(program_, *share.memory, area, {&sums, 1}, [&](const Rect& block, int, Strip lanes) {
      if (ranking_) ranking_->Offer(share, block, lanes);
    });
  }

  const Step& step_;
  const int64_t matrix_rows_;
  const int64_t columns_;
  const int64_t depth_;
  const TapeProgram program_;
  std::optional<Ranking> ranking_;
  int64_t chains_ = 1;  // that run as tiles of their own
  std::vector<Pass> passes_;
};

}  // namespace

std::unique_ptr<Kernel> MakeProductKernel(const Plan& plan, const Step& step) {
  return std::make_unique<ProductKernel>(plan, step);
}

}  // namespace halfpipe::cpu
