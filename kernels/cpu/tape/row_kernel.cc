#include "kernels/cpu/tape/row_kernel.h"

#include "kernels/cpu/tape/tape_machine.h"

namespace halfpipe::cpu {
namespace {

class RowKernel final : public Kernel {
 public:
  explicit RowKernel(const StepContext& context)
      : nest_(context.nest),
        reduces_(nest_.Has(Instruction::Kind::kReduce)),
        program_(CompileTape(
            context.plan, nest_,
            {.roots = OutputsOf(nest_), .segment = reduces_ ? nest_.row_length() : 0})) {}

  Needs needs() const override {
    return {.good_rows = program_.good_rows,
            .seconds = SecondsPerElement(program_) * static_cast<double>(nest_.elements())};
  }

  int64_t footprint_bytes() const override { return kBytes<RowKernel> + program_.heap_bytes(); }

  int64_t TileCount(const Share& share, int /*pass*/) const override { return Cut(share).size(); }

  absl::Status RunTile(const Share& share, int /*pass*/, int64_t tile) const override {
    return RunTape(program_, share, Cut(share)[tile]);
  }

 private:
  Grid Cut(const Share& share) const {
    const int64_t width = program_.frame.columns;
    return TilesOf(program_, {share.begin, share.rows(), 0, width}, share.workers,
                   reduces_ ? width : kTileColumnStep);
  }

  const LoopNest& nest_;
  const bool reduces_;
  const TapeProgram program_;
};

}  // namespace

std::unique_ptr<Kernel> MakeRowKernel(const StepContext& context) {
  return std::make_unique<RowKernel>(context);
}

}  // namespace halfpipe::cpu
