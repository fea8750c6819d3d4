// Convolves tile by tile, and runs the tape, as the epilogue, on each tile's sums while they are
// still in cache.
#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/conv/conv_tiling.h"
#include "kernels/cpu/conv/tile_sums.h"
#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

constexpr const char* NameOf(ConvLanes lanes) {
  return lanes == ConvLanes::kFilters ? "filters across lanes" : "pixels across lanes";
}

std::optional<ConvLanes> ForcedLanes(const Tuning& tuning) {
  for (const ConvLanes lanes : {ConvLanes::kFilters, ConvLanes::kPixels}) {
    if (tuning.strategy == NameOf(lanes)) return lanes;
  }
  return std::nullopt;
}

ConvShape ShapeOf(const ConvStep& step) {
  return {.window = step.window,
          .groups = step.groups,
          .channels = step.weights.axes[0].size,
          .filters = step.shape[1] / step.groups,
          .input = {step.input.axes[1].size, step.input.axes[2].size},
          .output = {step.shape[2], step.shape[3]}};
}

// The tape sees a row for each plane of the result.
LoopNest ByPlanes(LoopNest nest) {
  nest.row_rank = 2;
  return nest;
}

// A very deep sum takes several passes, and waits in the workspace between them.
class ConvKernel final : public Kernel {
 public:
  ConvKernel(const StepContext& context, const ConvStep& step)
      : step_(step),
        nest_(ByPlanes(context.nest)),
        program_(CompileTape(context.plan, nest_,
                             {.supplied = nest_.InstructionsOf(Instruction::Kind::kReceive),
                              .roots = OutputsOf(nest_),
                              .is_epilogue = true})),
        shape_(ShapeOf(step)),
        tiling_(shape_, SecondsPerElement(program_), ForcedLanes(context.tuning)) {}

  Needs needs() const override {
    return {.passes = passes(),
            .workspace_row_bytes = passes() > 1 ? planes() * plane_bytes() : 0,
            .good_rows = tiling_.good_images(),
            .seconds = static_cast<double>(nest_.shape[0]) * tiling_.SecondsPerImage()};
  }

  std::string algorithm() const override {
    return std::string("strategy: ") + NameOf(tiling_.lanes());
  }

  int64_t footprint_bytes() const override {
    return kBytes<ConvKernel> + HeapBytes(nest_) + program_.heap_bytes();
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override {
    return tiling_.Cut(share.rows(), share.workers).size();
  }

  absl::Status RunTile(const Share& share, int pass, int64_t index) const override {
    const Boxes<5> tiles = tiling_.Cut(share.rows(), share.workers);
    const ConvTile tile = TileOf(tiles[index]);
    const Convolution conv{shape_, StackOf(share, step_.input, 0).From(share.begin, 0),
                           StackOf(share, step_.weights, 1)};
    const int64_t first = pass * chains_per_pass();
    const int64_t end = std::min(first + chains_per_pass(), tiling_.chain_count());
    Sums totals;
    if (tiling_.chain_count() > 1) {
      HP_ASSIGN_OR_RETURN(totals, TotalsOf(share, tile));
    }
    for (int64_t chain = first; chain < end; ++chain) {
      simd::PrefetchQueue ahead;
      if (chain + 1 == tiling_.chain_count()) PrefetchTape(share, tile, ahead);
      // Workers take tiles in turn, so this is likely to be this one's next.
      const int64_t next = index + share.workers;
      if (chain + 1 < end) {
        PrefetchChain(conv, tile, tiling_.ChainAt(chain + 1), tiling_.lanes(), ahead);
      } else if (next < tiles.size()) {
        PrefetchChain(conv, TileOf(tiles[next]), tiling_.ChainAt(first), tiling_.lanes(), ahead);
      }
      HP_ASSIGN_OR_RETURN(const Strip sums,
                          SumChain(conv, tile, tiling_.ChainAt(chain), tiling_.lanes(), ahead));
      if (tiling_.chain_count() == 1) return Finish(share, tile, InStrip(tile, sums));
      Accumulate(tile, InStrip(tile, sums), /*is_first=*/chain == 0, totals);
    }
    return end == tiling_.chain_count() ? Finish(share, tile, totals) : absl::OkStatus();
  }

 private:
  // A tile's sums: for each image, a row for each filter.
  struct Sums {
    Strip first;
    int64_t image_bytes = 0;

    Strip Of(int64_t image) const { return {first.data + image * image_bytes, first.pitch}; }
  };

  static Sums InStrip(const ConvTile& tile, Strip strip) {
    return {strip, tile.image_pixels() * kBytes<float>};
  }

  int64_t planes() const { return nest_.shape[1]; }
  int64_t plane_bytes() const { return program_.frame.columns * kBytes<float>; }
  int64_t FirstPixelOf(const ConvTile& tile) const {
    return tile.rows.first * shape_.output[1] + tile.columns.first;
  }
  // Only a broadcast filter can be so deep that the count of passes needs a bound.
  int64_t chains_per_pass() const {
    constexpr int64_t kMostPasses = 1 << 20;
    return std::max(ConvTiling::kChainsPerPass, DivideUp(tiling_.chain_count(), kMostPasses));
  }
  int passes() const {
    return static_cast<int>(DivideUp(tiling_.chain_count(), chains_per_pass()));
  }

  // `axis` is the one of the index space that selects an item.
  PlaneStack StackOf(const Share& share, const SlidingStep::Planes& planes, int axis) const {
    const Layout& layout = nest_.accesses[planes.access].layout;
    return {
        program_.walks[planes.access].MatrixAt(share.memory->RegionOf(planes.access), layout.offset,
                                               planes.axes[1].stride, planes.axes[2].stride),
        layout.strides[axis], planes.axes[0].stride};
  }

  absl::StatusOr<Sums> TotalsOf(const Share& share, const ConvTile& tile) const {
    if (passes() > 1) {
      const int64_t plane = tile.images.first * planes() + shape_.FirstFilterOf(tile);
      return Sums{{share.workspace + plane * plane_bytes() + FirstPixelOf(tile) * kBytes<float>,
                   plane_bytes()},
                  planes() * plane_bytes()};
    }
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(float* totals, scratch.Get<float>(tile.all_filters() * tile.pixels()));
    return InStrip(tile, StripOfFloats(totals, tile.pixels()));
  }

  static void Accumulate(const ConvTile& tile, const Sums& sums, bool is_first,
                         const Sums& totals) {
    const simd::LaneKernel add = simd::FindOpKernel(Op::kAdd, simd::Form::kLanes, {});
    for (int64_t image = 0; image < tile.images.count; ++image) {
      for (int64_t filter = 0; filter < tile.all_filters(); ++filter) {
        std::byte* total = totals.Of(image).Row(filter);
        const std::byte* sum = sums.Of(image).Row(filter);
        if (is_first) {
          std::memcpy(total, sum, tile.image_pixels() * sizeof(float));
        } else {
          add(total, total, sum, nullptr, tile.image_pixels());
        }
      }
    }
  }

  // The part of the tape's frame that one of a tile's images takes.
  Rect AreaOf(const Share& share, const ConvTile& tile, int64_t image) const {
    return {(share.begin + tile.images.first + image) * planes() + shape_.FirstFilterOf(tile),
            tile.all_filters(), FirstPixelOf(tile), tile.image_pixels()};
  }

  // Queues the tape's results and its operands of the same shape, such as a residual.
  void PrefetchTape(const Share& share, const ConvTile& tile, simd::PrefetchQueue& ahead) const {
    for (const int index : program_.buffer_walks) {
      const Walk& walk = program_.walks[index];
      if (!walk.columns.Steps(1) || walk.access->window) continue;
      const Region region = share.memory->RegionOf(index);
      if (walk.access->is_written && region.is_whole && bypasses_caches_) continue;
      for (int64_t image = 0; image < tile.images.count; ++image) {
        const Rect area = AreaOf(share, tile, image);
        const Strip rows = walk.StripAt(region, area);
        ahead.Add({rows.data, area.rows, area.columns * SizeOf(walk.dtype), rows.pitch,
                   walk.access->is_written});
      }
    }
  }

  absl::Status Finish(const Share& share, const ConvTile& tile, const Sums& sums) const {
    for (int64_t image = 0; image < tile.images.count; ++image) {
      const Strip rows = sums.Of(image);
      HP_RETURN_IF_ERROR(RunTape(program_, share, AreaOf(share, tile, image), {&rows, 1}));
    }
    return absl::OkStatus();
  }

  const ConvStep& step_;
  const LoopNest nest_;
  const TapeProgram program_;
  const ConvShape shape_;
  const ConvTiling tiling_;
  const bool bypasses_caches_ = std::ranges::any_of(program_.operations, [](const Operation& each) {
    return each.non_temporal || each.kind == Operation::Kind::kNonTemporalStore;
  });
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ConvStep& conv) {
  return std::make_unique<ConvKernel>(context, conv);
}

}  // namespace halfpipe::cpu
