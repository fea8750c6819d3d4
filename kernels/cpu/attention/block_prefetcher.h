// Prefetches a KV cache for attention with few queries, which is bound by memory latency.
#pragma once

#include <cstdint>

#include "kernels/cpu/attention/query_set.h"

namespace halfpipe::cpu {

// A cache that grows by appending stores a position's keys and values together, and those of one
// head far apart. Reading head by head then misses the TLB and the DRAM's open row every cache line
// or two. So a block is first fetched position by position, for several heads at once.
class BlockPrefetcher {
 public:
  // Each run of `sharing_rows` rows is a head: it shares its keys and values.
  BlockPrefetcher(const StepContext& context, const AttentionOperands& operands,
                  int64_t sharing_rows);

  // The most rows whose blocks fit L2 together, or 0 if the step would not gain.
  int64_t most_rows() const { return most_rows_; }
  void Prefetch(const BandMemory& memory, int64_t first_row, int64_t end_row, int64_t block) const;

 private:
  const AttentionOperands& operands_;
  const int64_t sharing_rows_;
  int64_t most_rows_ = 0;
};

}  // namespace halfpipe::cpu
