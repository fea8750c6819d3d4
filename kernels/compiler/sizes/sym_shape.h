// Shapes and types whose sizes are SymInts.
#pragma once

#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "halfpipe/dtype.h"
#include "kernels/compiler/sizes/sym_int.h"

namespace halfpipe {

using SymShape = absl::InlinedVector<SymInt, kMaxRank>;

inline SymInt ElementCount(const SymShape& shape) {
  SymInt count = 1;
  for (const SymInt size : shape) count *= size;
  return count;
}

// As CheckShape() does for concrete sizes. It guards that the shape stays valid.
absl::Status CheckShape(const SymShape& shape);

struct SymType {
  DType dtype = DType::kF32;
  SymShape shape;

  static SymType Of(const TensorType& type) {
    return {type.dtype, {type.shape.begin(), type.shape.end()}};
  }

  SymInt elements() const { return ElementCount(shape); }
  // As in "f16[2, 3]", from the hints.
  std::string ToString() const;

  friend bool operator==(const SymType&, const SymType&) = default;
};

// These apply the SymInt methods hint() and ValueOrPlaceholder() to every size.
Shape HintOf(const SymShape& shape);
inline TensorType HintOf(const SymType& type) { return {type.dtype, HintOf(type.shape)}; }
Shape WithPlaceholders(const SymShape& shape);

}  // namespace halfpipe
