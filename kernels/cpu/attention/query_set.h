// Attention of some queries that share their keys, to one block of those keys at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "kernels/cpu/attention/spans.h"
#include "kernels/simd/attention/online_softmax.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {

// Blocks start at multiples of this position. Changing it changes the bits of results.
inline constexpr int64_t kBlockKeys = 256;

// Where a step finds its operands.
struct AttentionOperands {
  const AttentionStep& step;
  std::span<const Walk> walks;  // by access
  int64_t width = 1;            // E
  Spans keys;
  Spans values;
};

// Names the keys and values of one block, as the query of one row reads them.
struct RowAndBlock {
  int64_t row = 0;
  int64_t block = 0;
};

// Both products of a block widen one panel of keys or values at a time into L1, and pass all the
// queries by it. Each sum is one chain of multiply-adds, over the features or over the keys that
// the query sees, so a query's summary does not depend on the others in its set.
//
// It works in its thread's scratch, so a thread may have only one at a time.
class QuerySet {
 public:
  // The most queries of a set, such that its scratch stays in L2.
  static int64_t MostRows(int64_t depth, int64_t width);

  // Off if the caller has fetched the keys and values already.
  enum class Prefetching : uint8_t { kOn, kOff };

  QuerySet(const AttentionOperands& operands, const BandMemory& memory, Prefetching prefetching)
      : operands_(operands), step_(operands.step), memory_(memory), prefetching_(prefetching) {}

  // Takes the queries of these rows of the step, in place of any earlier ones.
  absl::Status Load(int64_t first_row, int64_t rows);

  // Causality hides the blocks from this one on from all the queries.
  int64_t end_block() const { return DivideUp(end_key_, kBlockKeys); }
  // Two arrays of summaries in the scratch, for the caller's use.
  simd::Summaries totals() const { return totals_; }
  simd::Summaries parts() const { return totals_.From(rows_); }

  // Meanwhile it prefetches the keys of `next`.
  void Summarize(int64_t block, simd::Summaries to, std::optional<RowAndBlock> next);

 private:
  struct Query {
    int64_t end_key = 0;  // causality hides the keys from this one on
    const std::byte* mask = nullptr;
    // The keys of the current block, up to the last that is visible.
    int64_t keys = 0;
  };
  // The queries of one call of a microkernel, with the range of their Query::keys.
  struct Group {
    int64_t row = 0;
    int64_t rows = 0;
    int64_t least_keys = 0;
    int64_t most_keys = 0;
  };

  DType mask_type() const { return operands_.walks[step_.mask->access].dtype; }

  void WidenQueries();
  // These are the phases of a block that starts at `first_key`. CountKeys() returns how many of its
  // keys the others have to read.
  int64_t CountKeys(int64_t first_key);
  void MultiplyKeys(int64_t first_key, int64_t keys);
  void Weigh(int64_t first_key, simd::Summaries to);
  void MultiplyValues(int64_t first_key, int64_t keys, simd::Summaries to,
                      std::optional<RowAndBlock> next);
  // `values` are this part of the block's positions and features.
  void AddValues(const simd::Microkernels::ByRows& multiply, const simd::Matrix& values,
                 const Rect& part, simd::Summaries to, simd::Prefetcher& ahead);

  // Widens a rectangle of positions and features into the panel, whose rows are whole vectors.
  void Pack(const Spans& spans, const Rect& part, bool transposed, simd::Prefetcher& ahead);
  simd::Prefetcher PrefetcherFor(const Spans& spans, RowAndBlock place, int64_t features,
                                 int64_t ticks) const;
  // How often the microkernels tick while all the queries pass by this many keys' or values'
  // elements.
  int64_t TicksToMultiply(int64_t elements) const;
  void WidenMask(const std::byte* mask, int64_t first_key);

  const AttentionOperands& operands_;
  const AttentionStep& step_;
  const BandMemory& memory_;
  const Prefetching prefetching_;
  const simd::Microkernels& microkernels_ = simd::BestMicrokernels();
  const simd::OnlineSoftmax& softmax_ = simd::BestOnlineSoftmax();

  int64_t first_row_ = 0;
  int64_t rows_ = 0;
  int64_t end_key_ = 0;

  // The rest is in the scratch.
  std::span<Query> queries_;
  std::span<Group> groups_;
  float* features_ = nullptr;  // of the queries
  float* scores_ = nullptr;    // of one block: first the dot products, and then the weights
  float* panel_ = nullptr;
  float* mask_row_ = nullptr;
  simd::Summaries totals_;
};

}  // namespace halfpipe::cpu
