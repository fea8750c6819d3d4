// Adds the sums of each row's segments in order, in f64, as the reduction of a long row does.
#include <memory>

#include "kernels/compiler/planner/tactics.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/reduce/levels.h"

namespace halfpipe::cpu {
namespace {

static_assert(Tactics().segment == kSegment, "a split sum would not keep its bits");

class SegmentSumKernel final : public Kernel {
 public:
  explicit SegmentSumKernel(const LoopNest& nest) : nest_(nest) {
    HP_DCHECK(nest.tape.size() == 3 && nest.tape[0].kind == Instruction::Kind::kLoad);
    HP_DCHECK(nest.tape[0].dtype == DType::kF32 && nest.tape[2].dtype == DType::kF32);
    HP_DCHECK(nest.row_rank == 1 && nest.shape.size() <= 2);
  }

  Needs needs() const override {
    constexpr double kSecondsPerAddition = 1.5e-9;
    return {.seconds = kSecondsPerAddition * static_cast<double>(nest_.elements())};
  }

  int64_t footprint_bytes() const override { return kBytes<SegmentSumKernel>; }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    const Rect area = Cut(share)[tile];
    const int64_t length = nest_.row_length();
    const float* segments = FloatAt(share, nest_.tape.front(), area.row * length);
    float* totals = FloatAt(share, nest_.tape.back(), area.row);
    for (int64_t row = 0; row < area.rows; ++row) {
      totals[row] = SumOfSegments(segments + row * length, length);
    }
    return absl::OkStatus();
  }

 private:
  static float* FloatAt(const Share& share, const Instruction& instruction, int64_t element) {
    const Region region = share.memory->RegionOf(instruction.argument);
    return reinterpret_cast<float*>(region.data) + (element - region.first);
  }

  Grid Cut(const Share& share) const {
    constexpr int64_t kAdditionsPerTile = 1 << 15;
    return {{share.begin, share.rows(), 0, 1}, DivideUp(kAdditionsPerTile, nest_.row_length())};
  }

  const LoopNest& nest_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const SegmentSumStep& /*sum*/) {
  return std::make_unique<SegmentSumKernel>(context.nest);
}

}  // namespace halfpipe::cpu
