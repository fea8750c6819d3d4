// Running totals along each row. The tape computes the elements and hands them over through kYield.
#pragma once

#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/plan/steps/row_step.h"

namespace halfpipe {

struct ScanStep : RowStep {
  // kAdd, kMultiply or an integer twin. Integer totals are i64, and floats may be of any type.
  Op op = Op::kAdd;

  std::string Headline(const LoopNest& nest, std::span<const Buffer> /*buffers*/) const {
    return absl::StrCat("scan [", nest.row_count(), ", ", nest.row_length(), "]");
  }

  friend bool operator==(const ScanStep&, const ScanStep&) = default;
};

}  // namespace halfpipe
