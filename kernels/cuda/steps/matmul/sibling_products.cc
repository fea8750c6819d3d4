#include "kernels/cuda/steps/matmul/sibling_products.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/faster_route.h"
#include "kernels/cuda/steps/matmul/product_step.h"

namespace halfpipe::cuda {
namespace {

// Each number of siblings is another kernel to compile.
constexpr size_t kMostSiblings = 3;

// Whether one of the steps writes memory that the other touches. Buffers may share a cell.
bool Conflict(std::span<const Buffer> buffers, const LoopNest& a, const LoopNest& b) {
  for (const Access& first : a.accesses) {
    for (const Access& second : b.accesses) {
      if (first.buffer == kNoBuffer || second.buffer == kNoBuffer) continue;
      const int cell = buffers[first.buffer].cell;
      const bool overlap =
          first.buffer == second.buffer || (cell >= 0 && cell == buffers[second.buffer].cell);
      if (overlap && (first.is_written || second.is_written)) return true;
    }
  }
  return false;
}

class SiblingKernel final : public StepKernel {
 public:
  SiblingKernel(std::vector<const StepProduct*> siblings, FusedKernel kernel)
      : siblings_(std::move(siblings)), kernel_(std::move(kernel)) {}

  int step_count() const override { return static_cast<int>(siblings_.size()); }
  std::vector<const std::string*> sources() const override { return {&kernel_.source()}; }
  // The steps' own kernels account for it.
  Work work() const override { return {}; }
  int64_t footprint_bytes() const override {
    return kBytes<SiblingKernel> + HeapBytes(siblings_) + kernel_.heap_bytes();
  }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    const size_t each = views.size() / siblings_.size();
    const auto views_of = [&](size_t i) { return views.subspan(i * each, each); };
    const auto apart = [&]() -> absl::Status {
      for (size_t i = 0; i < siblings_.size(); ++i) {
        HP_RETURN_IF_ERROR(siblings_[i]->Enqueue(launch, shape, views_of(i)));
      }
      return absl::OkStatus();
    };
    const auto together = [&]() -> absl::Status {
      std::vector<std::byte> parameter;
      Grid grid;
      for (size_t i = 0; i < siblings_.size(); ++i) {
        HP_ASSIGN_OR_RETURN(grid,
                            siblings_[i]->AddArguments(launch, shape, views_of(i), {}, parameter));
      }
      grid.blocks *= step_count();
      return kernel_.Launch(launch, grid, parameter);
    };
    for (size_t i = 0; i < siblings_.size(); ++i) {
      if (!siblings_[i]->CanFuse(launch, shape, views_of(i))) return apart();
    }
    return EnqueueFasterRoute(launch, kernel_, shape, siblings_.front()->depth(), together, apart);
  }

 private:
  const std::vector<const StepProduct*> siblings_;
  const FusedKernel kernel_;
};

}  // namespace

std::unique_ptr<StepKernel> MakeSiblingKernel(
    std::span<const Buffer> buffers, std::span<const std::shared_ptr<const StepKernel>> kernels) {
  const StepProduct* first = kernels.front()->product();
  const auto can_join = [&](size_t next) {
    const StepProduct* product = kernels[next]->product();
    return product != nullptr && product->IsLike(*first) &&
           std::ranges::none_of(kernels.first(next), [&](const auto& earlier) {
             return Conflict(buffers, earlier->product()->nest(), product->nest());
           });
  };
  size_t count = 1;
  while (first != nullptr && count < std::min(kernels.size(), kMostSiblings) && can_join(count))
    ++count;
  if (count == 1) return nullptr;

  std::optional<FusedKernel> kernel = first->MakeFusedKernel(static_cast<int>(count));
  if (!kernel) return nullptr;
  std::vector<const StepProduct*> siblings;
  for (const auto& sibling : kernels.first(count)) siblings.push_back(sibling->product());
  return std::make_unique<SiblingKernel>(std::move(siblings), *std::move(kernel));
}

}  // namespace halfpipe::cuda
