// Scaled dot-product attention over the index space [queries..., E]. A row is one query's weighted
// sum of the values, and the tape is the epilogue: it gets each f32 result through kReceive.
//
// Batches, heads and positions are all just axes of the queries. Queries share their keys along the
// axes where the keys' and values' accesses have stride 0.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/steps/step_kind.h"

namespace halfpipe {

struct AttentionStep {
  // Consecutive keys or values that are in one buffer, of any float type.
  struct Span {
    // Addresses the first feature at the span's first position. Its stride along E is 0.
    int access = 0;
    int64_t length = 0;
    int64_t position_stride = 0;
    int64_t feature_stride = 0;

    friend bool operator==(const Span&, const Span&) = default;
  };
  // One element for each key. In a bool buffer, true is visible. A float is added to the score.
  struct Mask {
    int access = 0;  // addresses key 0, with stride 0 along E
    int64_t position_stride = 0;

    friend bool operator==(const Mask&, const Mask&) = default;
  };

  // The access of a query's first feature, with stride 0 along E.
  int query = 0;
  int64_t query_stride = 0;  // along D
  int64_t depth = 1;         // D
  int64_t key_count = 1;     // T
  // Each list covers the T positions in order. There are several spans where the operand is a
  // concat along T, and the two lists need not be cut at the same positions.
  std::vector<Span> keys;
  std::vector<Span> values;
  // The values' type in the program, to which the weights may be rounded. Their buffers may have a
  // narrower one.
  DType value_type = DType::kF32;
  int64_t scale_bits = 0;  // of an f32, which may be computed from sizes
  std::optional<Mask> mask;
  // For causal attention: an iota access that gives the position of the last key that a query sees.
  // It is below T, and negative for a query that sees none.
  std::optional<int> last_key;

  Extent ExtentOf(const LoopNest& nest, int access, const Box& box) const;
  bool NeedsWhole(int access) const;
  const ProductStep* product() const { return nullptr; }
  // Keeps at least one axis of queries.
  void RestoreAxes(LoopNest& nest) const;
  void ForEachSize(SizeVisitor visit);
  int64_t heap_bytes() const;

  std::string Headline(const LoopNest& nest, std::span<const Buffer> buffers) const;
  double FlopsPerElement(const LoopNest& nest) const;
  void Verify(const LoopNest& nest) const;

  float scale() const { return std::bit_cast<float>(static_cast<uint32_t>(scale_bits)); }
  // How many keys a query sees on average, as far as causality goes.
  double MeanVisibleKeys(const LoopNest& nest) const;

  friend bool operator==(const AttentionStep&, const AttentionStep&) = default;
};

}  // namespace halfpipe
