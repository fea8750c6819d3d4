// A stable sort of a row that is too long for one tile. The first pass sorts segments that fit in
// cache. Each later one merges up to 256 runs into one, so most rows go through memory only twice.
// In every pass a tile produces one segment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/simd/rank/stable_sort.h"

namespace halfpipe::cpu {

// simd::SortStably(), with the thread's scratch.
template <typename Value>
absl::Status SortInCache(const Value* values, int64_t rows, int64_t length, int64_t first_position,
                         simd::Sorted<Value> sorted);

// A rough estimate for one core, for a row of any length.
double SortSecondsPerElement(int64_t length, bool has_wide_keys);

// For float, int32_t and int64_t. The runs of a row are kept in that row's `workspace`.
template <typename Value>
class MergeSort {
 public:
  MergeSort(int64_t length, bool keeps_positions);

  // The passes after the first. With none, the row is one segment.
  int merges() const { return merges_; }
  int64_t segment_length() const { return segment_length_; }
  int64_t workspace_bytes() const;

  // Where `pass` may leave its results, from `column` on. The next pass reads them there.
  simd::Sorted<Value> RunsAfter(int pass, std::byte* workspace, int64_t column) const;
  // Produces `count` results of `pass`, which is not the first, from `column` on. That is a segment
  // or, in the last pass, any range of no greater length.
  absl::Status Merge(int pass, std::byte* workspace, int64_t column, int64_t count,
                     simd::Sorted<Value> merged) const;

 private:
  int64_t copy_bytes() const;

  int64_t length_;
  bool keeps_positions_;
  int64_t segment_length_;
  int merges_;
  int64_t fan_in_ = 1;
};

}  // namespace halfpipe::cpu
