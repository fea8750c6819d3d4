// One kernel of a plan.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/compiler/plan/loop_nest.h"
#include "kernels/compiler/plan/steps/attention.h"
#include "kernels/compiler/plan/steps/map.h"
#include "kernels/compiler/plan/steps/product.h"
#include "kernels/compiler/plan/steps/reduce.h"
#include "kernels/compiler/plan/steps/scan.h"
#include "kernels/compiler/plan/steps/scatter.h"
#include "kernels/compiler/plan/steps/sliding.h"
#include "kernels/compiler/plan/steps/sort.h"
#include "kernels/compiler/plan/steps/step_kind.h"
#include "kernels/compiler/plan/steps/top_k.h"

namespace halfpipe {

template <StepKind... Kinds>
using AnyOfKinds = std::variant<Kinds...>;

struct Step : LoopNest {
  // What the step does besides running its tape. Code reaches it only through Visit(), so a new
  // kind does not compile until it satisfies StepKind and each device has a MakeKernel() for it.
  AnyOfKinds<MapStep, ReduceStep, SegmentSumStep, ProductStep, TopKStep, AttentionStep, ScanStep,
             SortStep, ScatterStep, ConvStep, PoolStep>
      kind;
  // For `explain`: the functions and operations that were fused, in order.
  std::vector<absl::string_view> fused;
  // For profiles: Node::position of its costliest operation. Twins may differ in it.
  int32_t position = 0;

  template <typename Visitor>
  decltype(auto) Visit(Visitor&& visitor) const {
    return std::visit(std::forward<Visitor>(visitor), kind);
  }

  // These forward to the step's kind; see StepKind. If the rows miss the access's window, the
  // extent is empty: its highest element is -1.
  Extent ExtentOf(int access, int64_t begin_row, int64_t end_row) const;
  bool NeedsWhole(int access) const;
  const ProductStep* product() const;
  double flops() const;

  // Coalesces neighbouring axes that every access steps through with one stride, which makes the
  // inner loops longer. The axes of a row are never merged with those outside it.
  void MergeAxes();
  void ForEachSize(SizeVisitor visit);

  // Whether the two differ at most in which buffers they use, and those are alike in type, size and
  // whether they live in a cell. The layers of a model have such steps.
  bool IsTwinOf(const Step& other, std::span<const Buffer> buffers) const;
  // The heap memory that the step owns.
  int64_t heap_bytes() const;
  // Debug checks of the tape, of the kind, and that every access stays inside its buffer.
  void Verify(std::span<const Buffer> buffers) const;
};

}  // namespace halfpipe
