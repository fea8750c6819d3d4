// What the host passes to the flash attention kernel. Both sides compile this file.
#pragma once

#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::kernel::flash {

inline constexpr int kMostQueryAxes = 5;
inline constexpr int kMostSpans = 8;

// In shared memory, queries, keys and values are cut into panels of this many features.
inline constexpr int kPanelFeatures = 64;
// A summary is one query's softmax over some of the keys, in f32: a sum for each feature of the
// values, and then this many more floats. Two of them are used, and the rest avoid bank conflicts.
inline constexpr int kSummaryTail = 8;

// Below 2^31, n / value is (n + (n * multiplier >> 32)) >> shift.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;
};

// An address for each query. Strides count bytes.
struct Addresses {
  Word origin;
  Word strides[kMostQueryAxes];
};

// Consecutive keys or values, whose features are contiguous.
struct Span {
  Addresses first;
  int position_stride;  // in bytes
  int end;              // the position after its last
};

struct Spans {
  int features;
  int count;
  Span spans[kMostSpans];
};

// The queries that share their keys form a batch, and are the rows of its tiles. Only the last two
// axes of queries can run within a batch. They are called heads and positions, and the head varies
// fastest from row to row, so that a tile spans few positions and causality hides many keys from
// it.
struct Arguments {
  // A block's number has four digits, from the fastest: the split, the batch within its section,
  // the tile counted from the last, and the section.
  Divisor splits;
  Divisor section_batches;
  Divisor tiles;  // of a batch
  // The first section lacks this many batches.
  int missing_batches;
  Divisor batch_sizes[kMostQueryAxes];  // 1 for an axis that runs within a batch
  Divisor heads;                        // of a batch
  int rows;                             // of a batch

  // The query at position p sees the keys up to last_key + p * last_key_step.
  int last_key;
  int last_key_step;
  int key_count;
  int split_keys;  // whole blocks of keys

  // A score is a dot product times `prescale`, masked, and its weight is 2^(score *
  // exponent_scale). Without a mask, `prescale` is usually 1, and then costs nothing.
  float prescale;
  float exponent_scale;  // positive and finite

  // If the keys are split: room for a summary of each row of each block, and a zeroed counter for
  // each tile.
  Word summaries;
  Word counters;

  Addresses queries;
  Addresses mask;  // contiguous along the keys
  Spans keys;
  Spans values;
};

}  // namespace halfpipe::kernel::flash
