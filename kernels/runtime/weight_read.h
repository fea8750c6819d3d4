// Finds the products of a plan that read a weight: a matrix that is one of the job's arguments, and
// that other jobs may multiply by too.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// With this many rows a product is bound by arithmetic, so they pay for reading its weight.
inline constexpr int64_t kAmpleRows = 48;

// A matrix seen as lines along K: the rows of a left operand, or the columns of a right one. The
// offset and the strides are in elements.
struct Lines {
  DType dtype = DType::kF32;
  int64_t offset = 0;
  int64_t line_stride = 0;
  int64_t depth_stride = 0;
  int64_t count = 0;
  int64_t depth = 0;

  int64_t elements() const { return count * depth; }

  friend bool operator==(const Lines&, const Lines&) = default;
};

struct WeightRead {
  enum class Side : uint8_t { kLeft, kRight };

  BufferId binding = kNoBuffer;
  int access = 0;
  Side side = Side::kRight;
  Lines weight;
  // The lines of the other operand, counted across its batch. They are called its rows, as they
  // are in `x @ w`.
  int64_t rows = 0;
};

// The weight is the operand with more lines. There is none if that is computed, is a concat,
// differs between the matrices of a batch, or is so small that it stays in cache anyway.
std::optional<WeightRead> WeightReadOf(const Plan& plan, const Step& step);

}  // namespace halfpipe
