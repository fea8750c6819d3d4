#include "kernels/cpu/rank/column_argmax.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/transposed.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/cpu/tape/tape_machine.h"
#include "kernels/simd/rank/across_lanes.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// The rows of the step that run at once. Fewer make the contiguous reads too short, and the best
// scores of more would not stay in L1.
constexpr int64_t kLeastRowsAtOnce = 128;
constexpr int64_t kMostRowsAtOnce = 2048;
// A tile takes whole rows of the step, so it may have to run longer than most.
constexpr double kLongestColumnTile = 2e-3;

template <typename Score>
class ColumnArgmax final : public Kernel {
 public:
  ColumnArgmax(const StepContext& context, const Ranks& ranks)
      : ranks_(ranks),
        nest_(Transposed(context.nest)),
        program_(CompileTape(context.plan, nest_, {.roots = OutputsOf(nest_)})),
        kernels_(simd::FindAcrossLanesKernels<Score>()) {}

  bool HasShortTiles() const { return RowsLasting(kLongestColumnTile) >= kLeastRowsAtOnce; }

  Needs needs() const override {
    return {.good_rows = std::min(across(), kMostRowsAtOnce),
            .seconds = seconds_per_row() * static_cast<double>(ranks_.rows())};
  }

  int64_t footprint_bytes() const override {
    return kBytes<ColumnArgmax> + HeapBytes(nest_) + program_.heap_bytes();
  }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    Rect area = Cut(share)[tile];
    for (const int64_t end = area.row + area.rows; area.row < end; area.row += area.rows) {
      area.rows = std::min({end - area.row, across() - area.row % across(), kMostRowsAtOnce});
      HP_RETURN_IF_ERROR(RankRows(share, area));
    }
    return absl::OkStatus();
  }

 private:
  using Column = typename simd::AcrossLanesKernels<Score>::Column;

  // How many rows of the step lie side by side in one matrix.
  int64_t across() const { return nest_.shape.back(); }
  double seconds_per_row() const {
    return SecondsPerElement(program_) * static_cast<double>(ranks_.length());
  }
  int64_t RowsLasting(double seconds) const {
    return static_cast<int64_t>(seconds / seconds_per_row());
  }

  Grid Cut(const Share& share) const {
    constexpr double kUsualTile = 200e-6;
    const int64_t most =
        std::min({std::max(RowsLasting(kUsualTile), kMostRowsAtOnce),
                  RowsLasting(kLongestColumnTile), DivideUp(share.rows(), share.workers)});
    return {{share.begin, share.rows(), 0, 1}, EvenPart(share.rows(), most, kTileColumnStep), 1};
  }

  absl::Status RankRows(const Share& share, const Rect& area) const {
    alignas(kCacheLineBytes) std::array<Score, kMostRowsAtOnce> best;
    alignas(kCacheLineBytes) std::array<Column, kMostRowsAtOnce> best_columns;
    std::fill_n(best.begin(), area.rows, simd::kLowestScore<Score>);
    std::fill_n(best_columns.begin(), area.rows, 0);
    const Rect transposed{area.row / across() * ranks_.length(), ranks_.length(),
                          area.row % across(), area.rows};
    const auto keep = [&](const Rect& block, int /*result*/, Strip lanes) {
      const int64_t first = block.column - transposed.column;
      for (int64_t i = 0; i < block.rows; ++i) {
        kernels_.keep_best(reinterpret_cast<const Score*>(lanes.Row(i)), block.columns,
                           block.row + i - transposed.row, &best[first], &best_columns[first]);
      }
    };
    HP_RETURN_IF_ERROR(RunTape(program_, *share.memory, transposed, {}, keep));
    return ranks_.Store(share, area, [&](void* scores, int64_t* columns) {
      std::copy_n(best.begin(), area.rows, static_cast<Score*>(scores));
      std::copy_n(best_columns.begin(), area.rows, columns);
    });
  }

  const Ranks ranks_;
  const LoopNest nest_;
  const TapeProgram program_;
  const simd::AcrossLanesKernels<Score> kernels_;
};

template <typename Score>
std::unique_ptr<Kernel> MakeIfTilesAreShort(const StepContext& context, const Ranks& ranks) {
  auto kernel = std::make_unique<ColumnArgmax<Score>>(context, ranks);
  return kernel->HasShortTiles() ? std::move(kernel) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> MakeColumnArgmax(const StepContext& context, const TopKStep& top_k) {
  const Shape& shape = context.nest.shape;
  if (top_k.k > 1 || top_k.source || shape.size() < 2 ||
      shape[shape.size() - 2] < kLeastRowsAtOnce || !ReadsAcrossRows(context.nest)) {
    return nullptr;
  }
  const Ranks ranks(context, top_k);
  return ranks.are_integers() ? MakeIfTilesAreShort<int64_t>(context, ranks)
                              : MakeIfTilesAreShort<float>(context, ranks);
}

}  // namespace halfpipe::cpu
