#include "kernels/compiler/plan/steps/attention.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/compiler/compile_meter.h"

namespace halfpipe {
namespace {

const AttentionStep::Span* SpanAt(const std::vector<AttentionStep::Span>& spans, int access) {
  const auto found = std::ranges::find(spans, access, &AttentionStep::Span::access);
  return found == spans.end() ? nullptr : &*found;
}

}  // namespace

Extent AttentionStep::ExtentOf(const LoopNest& nest, int access, const Box& box) const {
  const Extent first = box.ExtentIn(nest.accesses[access]);
  const auto over = [&](const Span& span, int64_t features) {
    return Extended(Extended(first, {span.length, span.position_stride}),
                    {features, span.feature_stride});
  };
  if (access == query) return Extended(first, {depth, query_stride});
  if (mask && access == mask->access) return Extended(first, {key_count, mask->position_stride});
  if (const Span* span = SpanAt(keys, access)) return over(*span, depth);
  if (const Span* span = SpanAt(values, access)) return over(*span, nest.shape.back());
  return first;
}

bool AttentionStep::NeedsWhole(int access) const {
  return SpanAt(keys, access) != nullptr || SpanAt(values, access) != nullptr;
}

void AttentionStep::RestoreAxes(LoopNest& nest) const {
  if (nest.shape.size() == 1) nest.InsertUnitAxis(0);
}

void AttentionStep::ForEachSize(SizeVisitor visit) {
  visit(query_stride);
  visit(depth);
  visit(key_count);
  visit(scale_bits);
  if (mask) visit(mask->position_stride);
  for (std::vector<Span>* spans : {&keys, &values}) {
    for (Span& span : *spans) {
      visit(span.length);
      visit(span.position_stride);
      visit(span.feature_stride);
    }
  }
}

int64_t AttentionStep::heap_bytes() const { return HeapBytes(keys) + HeapBytes(values); }

std::string AttentionStep::Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
  const auto type_of = [&](int access, int64_t rows, int64_t features) {
    return TensorType{buffers[nest.accesses[access].buffer].dtype, {rows, features}}.ToString();
  };
  return absl::StrCat(last_key ? "causal " : "", "attention of ",
                      type_of(query, nest.row_count(), depth), " to ",
                      type_of(keys.front().access, key_count, depth), " and ",
                      type_of(values.front().access, key_count, nest.shape.back()));
}

double AttentionStep::MeanVisibleKeys(const LoopNest& nest) const {
  if (!last_key) return static_cast<double>(key_count);
  const Extent last = halfpipe::ExtentOf(nest.shape, nest.accesses[*last_key].layout);
  return static_cast<double>(std::max<int64_t>(last.lowest, 0) + last.highest) / 2 + 1;
}

double AttentionStep::FlopsPerElement(const LoopNest& nest) const {
  const auto width = static_cast<double>(nest.shape.back());
  return 2 * MeanVisibleKeys(nest) * (static_cast<double>(depth) + width) / width;
}

void AttentionStep::Verify(const LoopNest& nest) const {
  const auto is_per_query = [&](int access) {
    return nest.accesses[access].layout.strides.back() == 0 && !nest.accesses[access].window;
  };
  HP_DCHECK(nest.shape.size() >= 2 && nest.row_rank == 1 && depth >= 1 && key_count >= 1);
  HP_DCHECK(is_per_query(query) && (!mask || is_per_query(mask->access)));
  HP_DCHECK(!last_key || is_per_query(*last_key));
  for (const std::vector<Span>* spans : {&keys, &values}) {
    int64_t positions = 0;
    for (const Span& span : *spans) {
      HP_DCHECK(span.length > 0 && is_per_query(span.access));
      positions += span.length;
    }
    HP_DCHECK(positions == key_count);
  }
  HP_DCHECK(nest.InstructionsOf(Instruction::Kind::kReceive).size() == 1);
  HP_DCHECK(!nest.Has(Instruction::Kind::kReduce));
}

}  // namespace halfpipe
