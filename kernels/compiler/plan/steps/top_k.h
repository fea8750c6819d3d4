// The k highest scores of each row, and their positions. The tape computes the scores and hands
// them over through kYield, so they are never stored.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "kernels/base/check.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/product.h"
#include "kernels/compiler/plan/steps/reduce.h"

namespace halfpipe {

struct TopKStep {
  int64_t k = 1;
  // The accesses through which the results are written; the positions are i64. Their last axis runs
  // over the k ranks, best first, instead of over the row.
  int values = 0;
  int positions = 0;
  // The product that the scores are computed from, if any, as in a similarity search. The tape is
  // then its epilogue.
  std::optional<ProductStep> source;

  Extent ExtentOf(const LoopNest& nest, int access, Box box) const {
    if (access == values || access == positions) box.shape.back() = k;
    return source ? source->ExtentOf(nest, access, box) : box.ExtentIn(nest.accesses[access]);
  }
  bool NeedsWhole(int access) const { return source && source->NeedsWhole(access); }
  const ProductStep* product() const { return source ? &*source : nullptr; }
  void RestoreAxes(LoopNest& nest) const {
    if (source) source->RestoreAxes(nest);
  }
  void ForEachSize(SizeVisitor visit) {
    visit(k);
    if (source) source->ForEachSize(visit);
  }
  int64_t heap_bytes() const { return source ? source->heap_bytes() : 0; }

  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const {
    return source ? source->Headline(nest, buffers) : ReduceStep().Headline(nest, buffers);
  }
  double FlopsPerElement(const LoopNest& nest) const {
    return source ? source->FlopsPerElement(nest) : 0;
  }

  void Verify(const LoopNest& nest) const {
    using enum Instruction::Kind;
    HP_DCHECK(nest.row_rank == 1 && k >= 1 && k <= nest.row_length());
    HP_DCHECK(nest.tape.back().kind == kYield && !nest.Has(kStore) && !nest.Has(kReduce));
    HP_DCHECK(nest.Has(kReceive) == source.has_value());
    if (source) source->Verify(nest);
  }

  friend bool operator==(const TopKStep&, const TopKStep&) = default;
};

}  // namespace halfpipe
