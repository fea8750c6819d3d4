// A top-k wraps the kernel that computes its scores, and offers each block of them to a Ranking
// while it is still in cache.
#include <memory>
#include <string>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/rank/column_argmax.h"
#include "kernels/cpu/rank/ranking.h"
#include "kernels/cpu/tape/row_kernel.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// Pass 0 clears the ranking. The scoring kernel's passes follow, and then the ranking's closing
// ones. A share's workspace holds the scoring kernel's part, and then the ranking's.
class TopKKernel final : public Kernel {
 public:
  TopKKernel(const StepContext& context, const TopKStep& top_k)
      : scoring_(top_k.source ? MakeKernel(context, *top_k.source) : MakeRowKernel(context)),
        scoring_passes_(scoring_->needs().passes),
        scoring_row_bytes_(RoundUp(scoring_->needs().workspace_row_bytes, kCacheLineBytes)),
        ranking_(MakeRanking(Ranks(context, top_k))) {}

  Needs needs() const override {
    Needs needs = scoring_->needs();
    needs.passes += 1 + ranking_->closing_passes();
    needs.workspace_row_bytes = scoring_row_bytes_ + ranking_->workspace_row_bytes();
    needs.seconds += ranking_->seconds();
    return needs;
  }

  std::string algorithm() const override { return scoring_->algorithm(); }

  int64_t footprint_bytes() const override {
    return kBytes<TopKKernel> + scoring_->footprint_bytes() + kAllocationOverhead +
           Ranking::kMostBytes;
  }

  int64_t TileCount(const Share& share, int pass) const override {
    return IsScoring(pass) ? scoring_->TileCount(share, pass - 1)
                           : ranking_->TileCount(share, RankingPass(pass));
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    if (!IsScoring(pass)) return ranking_->RunTile(ForRanking(share), RankingPass(pass), tile);
    return Score(share,
                 [&](const Share& scored) { return scoring_->RunTile(scored, pass - 1, tile); });
  }

  std::optional<Multiplication> multiplication() const override {
    std::optional<Multiplication> multiplication = scoring_->multiplication();
    if (multiplication) ++multiplication->first_pass;
    return multiplication;
  }

  absl::Status TakeSums(const Share& share, const Rect& area, const Strip& sums) const override {
    return Score(share,
                 [&](const Share& scored) { return scoring_->TakeSums(scored, area, sums); });
  }

 private:
  Share ForRanking(Share share) const {
    share.workspace += share.rows() * scoring_row_bytes_;
    return share;
  }

  // Calls `score` with a share whose yields go to the ranking.
  absl::Status Score(Share share, absl::FunctionRef<absl::Status(const Share&)> score) const {
    const Share ranked = ForRanking(share);
    const auto offer = [&](const Rect& block, int /*result*/, Strip scores) {
      ranking_->Offer(ranked, block, scores);
    };
    const ResultSink sink = offer;
    share.yields = &sink;
    return score(share);
  }

  bool IsScoring(int pass) const { return pass >= 1 && pass <= scoring_passes_; }
  int RankingPass(int pass) const { return pass == 0 ? 0 : pass - scoring_passes_; }

  const std::unique_ptr<Kernel> scoring_;
  const int scoring_passes_;
  const int64_t scoring_row_bytes_;
  const std::unique_ptr<Ranking> ranking_;
};

}  // namespace

std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const TopKStep& top_k) {
  if (std::unique_ptr<Kernel> kernel = MakeColumnArgmax(context, top_k)) return kernel;
  return std::make_unique<TopKKernel>(context, top_k);
}

}  // namespace halfpipe::cpu
