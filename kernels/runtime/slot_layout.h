// Where a band's scratch lies within its slot.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/base/arithmetic.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// The stage's cells come first, and then whatever the device adds. Offsets are in bytes.
class SlotLayout {
 public:
  SlotLayout() = default;
  SlotLayout(const Stage& stage, int64_t band_rows, int64_t alignment)
      : band_rows_(band_rows), alignment_(alignment) {
    for (const int64_t row_bytes : stage.cell_row_bytes) cell_offsets_.push_back(Add(row_bytes));
  }

  // Makes room for `row_bytes` for each row of a band, and returns its offset.
  int64_t Add(int64_t row_bytes) {
    return std::exchange(bytes_, bytes_ + RoundUp(row_bytes * band_rows_, alignment_));
  }

  int64_t cell_offset(int cell) const { return cell_offsets_[cell]; }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t band_rows_ = 0;
  int64_t alignment_ = 1;
  int64_t bytes_ = 0;
  std::vector<int64_t> cell_offsets_;
};

}  // namespace halfpipe
