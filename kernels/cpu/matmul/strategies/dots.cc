// Batches of products with too few results each to fill a vector: dot products, or the chains of
// one product with a very large K. Each lane of a vector accumulates a different product.
#include <algorithm>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

// Column i of `a` and column i of `b` are the operands of dot product i. `sums` has room for
// `count` floats, rounded up to whole vectors.
absl::Status DotProducts(const simd::Matrix& a, const simd::Matrix& b, int64_t count, int64_t depth,
                         float* sums) {
  constexpr int64_t kPanelDepth = 128;
  const simd::Microkernels& micro = simd::BestMicrokernels();
  const int64_t panel_floats = std::min(kPanelDepth, depth) * micro.lanes;
  HP_ASSIGN_OR_RETURN(float* a_panel, PackingScratch(2 * panel_floats));
  float* b_panel = a_panel + panel_floats;
  std::fill_n(a_panel, 2 * panel_floats, 0.0F);
  std::fill_n(sums, RoundUp(count, micro.lanes), 0.0F);

  for (int64_t first = 0; first < count; first += micro.lanes) {
    const int64_t lanes = std::min(micro.lanes, count - first);
    for (int64_t start = 0; start < depth; start += kPanelDepth) {
      const int64_t rows = std::min(kPanelDepth, depth - start);
      const auto pack = [&](const simd::Matrix& factor, float* panel) {
        const bool is_last = start + rows == depth;
        const simd::Matrix next =
            is_last ? factor.From(0, first + lanes) : factor.From(start + rows, first);
        simd::Prefetcher ahead =
            next.PrefetcherFor(rows, lanes, rows * lanes / simd::kElementsPerTick);
        simd::WidenMatrix(factor.From(start, first), rows, lanes, panel, micro.lanes, ahead);
      };
      pack(a, a_panel);
      pack(b, b_panel);
      micro.multiply_lanes(a_panel, 1, b_panel, 1, rows, sums + first);
    }
  }
  return absl::OkStatus();
}

class DotsStrategy final : public Strategy {
 public:
  std::string name() const override { return "dot products across lanes"; }

  bool CanRun(const Batch& shape) const override {
    constexpr int64_t kMostSums = 4;
    const Product& product = shape.first;
    return product.rows * product.columns <= kMostSums && product.depth <= kChainDepth;
  }

  // Each element of the result packs its operands again. With several elements, that pays off only
  // if the batch fills the vectors well and K is large.
  bool IsFastFor(const Batch& shape) const override {
    const Product& product = shape.first;
    const int64_t sums = product.rows * product.columns;
    if (sums == 1) return shape.count > 1;
    return shape.count >= 4 * sums && product.depth >= 256;
  }

  Tiling TilingFor(const Batch& shape) const override {
    constexpr int64_t kMultiplyAddsPerCall = 32 * kChainDepth;
    constexpr int64_t kMostProducts = 4096;
    Tiling tiling = PanelTiling();
    tiling.least_products = simd::BestMicrokernels().lanes;
    tiling.most_products = RoundUp(
        std::min(kMultiplyAddsPerCall / shape.first.depth, kMostProducts), tiling.least_products);
    return tiling;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Output output) const override {
    // The last product of a batch, or a partial chain, may come alone and would fill only one lane.
    if (batch.count == 1) return Panels(Orientation::kAsGiven).Multiply(batch, output);
    const auto& [a, b, rows, columns, depth] = batch.first;
    const int64_t each = rows * columns;
    const int64_t pitch = RoundUp(batch.count, simd::BestMicrokernels().lanes);
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(float* by_sum, scratch.Get<float>(2 * each * pitch));
    for (int64_t sum = 0; sum < each; ++sum) {
      const simd::Matrix lefts =
          a.From(sum / columns, 0).WithStrides(a.column_stride, batch.a_stride);
      const simd::Matrix rights =
          b.From(0, sum % columns).WithStrides(b.row_stride, batch.b_stride);
      HP_RETURN_IF_ERROR(DotProducts(lefts, rights, batch.count, depth, by_sum + sum * pitch));
    }
    if (each == 1) return StripOfFloats(by_sum, 1);
    float* by_product = by_sum + each * pitch;
    simd::Prefetcher none;
    simd::WidenMatrix(simd::MatrixOfFloats(by_sum, pitch).Transposed(), batch.count, each,
                      by_product, each, none);
    return StripOfFloats(by_product, columns);
  }
};

}  // namespace

const Strategy& Dots() {
  static const DotsStrategy strategy;
  return strategy;
}

}  // namespace halfpipe::cpu
