// Loads whose position along one axis comes from a tensor of indices.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/traffic.h"

namespace halfpipe::cpu {

// A block's indices, as i32 or i64: one for each element, or else one for each row.
struct Indices : Strip {
  DType dtype = DType::kI64;
  bool per_element = false;

  int64_t OfRow(int64_t row) const {
    return dtype == DType::kI32 ? *reinterpret_cast<const int32_t*>(Row(row))
                                : *reinterpret_cast<const int64_t*>(Row(row));
  }
};

// Whether each row of a gathered block is one run of the table's memory.
inline bool GathersRuns(const Walk& walk, Region from, const Indices& indices) {
  return !indices.per_element && from.interleaved == nullptr && walk.columns.Steps(1);
}

// For such a gather, writes the address of each row. Stops at an index that is out of range, and
// returns it.
std::optional<int64_t> FindRuns(const Walk& walk, Region from, const Rect& block,
                                const Indices& indices, const std::byte** runs);

// Like Collect(), with each element displaced along Access::gathered by a bounds-checked index.
absl::Status Gather(const Walk& walk, Region from, const Rect& block, const Indices& indices,
                    Strip to, const simd::Traffic& traffic);

}  // namespace halfpipe::cpu
