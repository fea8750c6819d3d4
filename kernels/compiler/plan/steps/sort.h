// Sorts each row, in ascending order. The tape computes the elements and hands them over through
// kYield. The sort is stable, -0 equals 0, and NaN comes last.
#pragma once

#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/plan/steps/row_step.h"

namespace halfpipe {

struct SortStep : RowStep {
  // A type that holds every element exactly. It may be narrower than the tape's lanes.
  DType key_type = DType::kF32;
  // Whether the results are the elements' positions, as i64. Otherwise they are the elements, as
  // `key_type`.
  bool writes_positions = false;

  std::string Headline(const LoopNest& nest, std::span<const Buffer> /*buffers*/) const {
    return absl::StrCat("sort [", nest.row_count(), ", ", nest.row_length(), "]");
  }

  friend bool operator==(const SortStep&, const SortStep&) = default;
};

}  // namespace halfpipe
