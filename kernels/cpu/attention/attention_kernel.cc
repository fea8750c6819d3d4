// Attention, without a matrix of scores. Each block of keys is summarized by itself, and a query's
// summaries are merged in the order of their blocks. Blocks are fixed by position, so no way of
// cutting the work changes a bit of the result.
#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/attention/attention_tiles.h"
#include "kernels/cpu/attention/block_prefetcher.h"
#include "kernels/cpu/attention/query_set.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const StepContext& context, const AttentionStep& step)
      : nest_(context.nest),
        program_(CompileTape(context.plan, nest_,
                             {.supplied = nest_.InstructionsOf(Instruction::Kind::kReceive),
                              .roots = OutputsOf(nest_),
                              .is_epilogue = true})),
        operands_{step, program_.walks, nest_.shape.back(), Spans(step.keys, program_.walks),
                  Spans(step.values, program_.walks)},
        sharing_rows_(
            std::min(operands_.keys.SharingRows(nest_), operands_.values.SharingRows(nest_))),
        tiles_({.rows = nest_.row_count(),
                .sharing_rows = sharing_rows_,
                .depth = step.depth,
                .width = operands_.width,
                .keys = step.key_count,
                .mean_visible_keys = step.MeanVisibleKeys(nest_),
                .tape_seconds = SecondsPerElement(program_)}),
        prefetcher_(context, operands_, sharing_rows_) {}

  Needs needs() const override {
    const int64_t summaries = tiles_.splits_keys() ? 1 + tiles_.round_blocks() : 1;
    const int64_t summary_bytes = simd::Summaries::PitchFor(operands_.width) * kBytes<float>;
    return {.passes = static_cast<int>(tiles_.rounds()) * passes_per_round(),
            .workspace_row_bytes = has_workspace() ? summaries * summary_bytes : 0,
            .good_rows = tiles_.splits_keys() ? nest_.row_count() : tiles_.set_rows(),
            .row_multiple = sharing_rows_,
            .seconds = tiles_.seconds()};
  }

  std::string algorithm() const override {
    return absl::StrCat(
        "online softmax", tiles_.splits_keys() ? ", split along the keys" : "",
        tiles_.rounds() > 1 ? absl::StrCat(", in ", tiles_.rounds(), " rounds") : "");
  }

  int64_t footprint_bytes() const override {
    return kBytes<AttentionKernel> + program_.heap_bytes() + operands_.keys.heap_bytes() +
           operands_.values.heap_bytes();
  }

  int64_t TileCount(const Share& share, int pass) const override { return Cut(share, pass).size(); }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    // The last causal queries have the most work, so they go first.
    const Grid grid = Cut(share, pass);
    const Rect cell = grid[tiles_.splits_keys() ? tile : grid.size() - 1 - tile];
    if (Merges(pass)) return MergeSaved(share, cell);
    // Unless the keys are split, a query's blocks must all be merged in one go.
    if (prefetcher_.most_rows() == 0 || (!tiles_.splits_keys() && cell.columns > 1)) {
      return SummarizeSets(share, cell, QuerySet::Prefetching::kOn);
    }
    const Grid parts{cell, prefetcher_.most_rows(), 1};
    for (int64_t index = 0; index < parts.size(); ++index) {
      const Rect part = parts[index];
      prefetcher_.Prefetch(*share.memory, std::max(part.row, share.begin), part.row + part.rows,
                           part.column);
      HP_RETURN_IF_ERROR(SummarizeSets(share, part, QuerySet::Prefetching::kOff));
    }
    return absl::OkStatus();
  }

 private:
  int passes_per_round() const { return tiles_.splits_keys() ? 2 : 1; }
  bool Merges(int pass) const { return pass % passes_per_round() == 1; }
  bool has_workspace() const { return tiles_.splits_keys() || tiles_.rounds() > 1; }

  Grid Cut(const Share& share, int pass) const {
    const int64_t round = pass / passes_per_round();
    return Merges(pass) ? tiles_.ForMerging(share, round) : tiles_.ForSummarizing(share, round);
  }

  // The workspace has the totals of the share's rows, which start as the summaries of block 0. If
  // the keys are split, those of each other block of the round follow.
  simd::Summaries Saved(const Share& share, int64_t row, int64_t block) const {
    const int64_t array = block == 0 ? 0 : 1 + block % tiles_.round_blocks();
    return simd::Summaries{reinterpret_cast<float*>(share.workspace), operands_.width}.From(
        array * share.rows() + row - share.begin);
  }

  // In the methods below, the columns of `area` are blocks of keys.

  absl::Status SummarizeSets(const Share& share, const Rect& cell,
                             QuerySet::Prefetching prefetching) const {
    const int64_t end = cell.row + cell.rows;
    QuerySet queries(operands_, *share.memory, prefetching);
    Rect area = cell;
    for (area.row = std::max(cell.row, share.begin); area.row < end; area.row += area.rows) {
      const int64_t sharing = std::min(end - area.row, sharing_rows_ - area.row % sharing_rows_);
      area.rows = EvenPart(sharing, tiles_.set_rows());
      HP_RETURN_IF_ERROR(queries.Load(area.row, area.rows));
      HP_RETURN_IF_ERROR(
          Summarize(share, area, queries, /*ends_tile=*/area.row + area.rows == end));
    }
    return absl::OkStatus();
  }

  absl::Status Summarize(const Share& share, const Rect& area, QuerySet& queries,
                         bool ends_tile) const {
    int64_t end = area.column + area.columns;
    if (!tiles_.splits_keys()) end = std::min(end, std::max<int64_t>(queries.end_block(), 1));
    const auto summarize = [&](int64_t block, simd::Summaries to) {
      std::optional<RowAndBlock> next;
      if (block + 1 < end) {
        next = {area.row, block + 1};
      } else if (!ends_tile) {
        next = {area.row + area.rows, area.column};
      }
      queries.Summarize(block, to, next);
    };
    if (tiles_.splits_keys()) {
      for (int64_t block = area.column; block < end; ++block) {
        summarize(block, Saved(share, area.row, block));
      }
      return absl::OkStatus();
    }
    const simd::Summaries totals = has_workspace() ? Saved(share, area.row, 0) : queries.totals();
    for (int64_t block = area.column; block < end; ++block) {
      summarize(block, block == 0 ? totals : queries.parts());
      if (block > 0) simd::BestOnlineSoftmax().merge(totals, queries.parts(), area.rows);
    }
    return FinishIfLast(share, area, totals);
  }

  absl::Status MergeSaved(const Share& share, const Rect& area) const {
    const simd::Summaries totals = Saved(share, area.row, 0);
    const int64_t end = area.column + area.columns;
    for (int64_t block = std::max<int64_t>(area.column, 1); block < end; ++block) {
      simd::BestOnlineSoftmax().merge(totals, Saved(share, area.row, block), area.rows);
    }
    return FinishIfLast(share, area, totals);
  }

  absl::Status FinishIfLast(const Share& share, const Rect& area, simd::Summaries totals) const {
    if ((area.column + area.columns) * kBlockKeys < operands_.step.key_count) {
      return absl::OkStatus();
    }
    simd::BestOnlineSoftmax().normalize(totals, area.rows);
    const Strip results = StripOfFloats(totals.values(), totals.pitch());
    return RunTape(program_, share, {area.row, area.rows, 0, operands_.width}, {&results, 1});
  }

  const LoopNest& nest_;
  const TapeProgram program_;
  const AttentionOperands operands_;
  const int64_t sharing_rows_;
  const AttentionTiles tiles_;
  const BlockPrefetcher prefetcher_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const AttentionStep& attention) {
  return std::make_unique<AttentionKernel>(context, attention);
}

}  // namespace halfpipe::cpu
