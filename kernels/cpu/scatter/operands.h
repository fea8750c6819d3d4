// The ids, the updates and the table of a scatter, as all its algorithms read and write them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/status/status.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/runtime/errors.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {

// The most elements that are converted at once. They stay in L1.
inline constexpr int64_t kScatterBlock = 1024;

// A matrix with any strides, in any layout.
class StridedOperand {
 public:
  // Room for a block, before and after it is converted.
  struct alignas(kCacheLineBytes) Room {
    std::array<int64_t, kScatterBlock> stored;
    std::array<int64_t, kScatterBlock> lanes;
  };

  StridedOperand(const StepContext& context, int access, int64_t row_stride, int64_t column_stride);

  DType dtype() const { return dtype_; }
  // Whether Read() needs no room, and so takes a block of any size.
  bool IsInPlace(const Share& share, DType wanted) const;
  // A block as `wanted`, which has the same lanes as dtype(). The pitch may be 0 or negative.
  Strip Read(const Share& share, const Rect& block, DType wanted, Room& room) const;

 private:
  int access_;
  DType dtype_;
  int64_t offset_;
  int64_t row_stride_;
  int64_t column_stride_;
};

// The rows of the table that one tile changes. Tiles that run together own different rows, and each
// goes through the same ids in order. So no row needs a lock, and its updates keep their order.
struct OwnedRows {
  int64_t first = 0;
  int64_t count = 0;
};

class ScatterOperands {
 public:
  ScatterOperands(const StepContext& context, const ScatterStep& scatter);

  int64_t height() const { return step_.height; }
  int64_t width() const { return step_.width; }
  int64_t count() const { return step_.count; }
  DType dtype() const { return dtype_; }  // of the table
  const StridedOperand& updates() const { return updates_; }
  bool updates_are_equal() const { return step_.update_stride == 0; }

  std::byte* Table(const Share& share) const;
  // Adds consecutive sums to the table from element `first` on, and rounds to f32 and then to the
  // table's type. `Sum` is double, or uint64_t for integers.
  template <typename Sum>
  void AddToTable(std::byte* table, int64_t first, const Sum* sums, int64_t count) const;

  // Cuts the first `columns` of the updates into rounds that one core applies in about a
  // millisecond. Each round is a pass, since it must follow the one before.
  Grid Rounds(int64_t columns) const;
  // Among how many tiles to divide the rows, if an update touches `row_bytes` in each.
  int64_t OwnerCount(const Share& share, int64_t row_bytes) const;
  OwnedRows RowsOf(int64_t owner, int64_t owners) const {
    const int64_t first = height() * owner / owners;
    return {first, height() * (owner + 1) / owners - first};
  }
  // A rough estimate for one core to go through the ids, and touch `row_bytes` of each one's row.
  double SecondsToVisit(int64_t row_bytes) const;

  // Checks the ids of the rows of `area`, and calls `visit(row, position)` for the owned ones.
  template <typename Visit>
  absl::Status ForEachId(const Share& share, const Rect& area, OwnedRows owned, Visit visit) const;
  // The same with `visit(first, update, columns)`, where `first` is an element of the table and
  // `update` points to that many elements of `wanted`.
  template <typename Visit>
  absl::Status ForEachUpdate(const Share& share, const Rect& area, OwnedRows owned, DType wanted,
                             Visit visit) const;

 private:
  // The hardware alone prefetches too little for a loop that also updates scattered memory.
  static constexpr int64_t kIdsAhead = 512;

  const ScatterStep step_;
  const DType dtype_;
  const int64_t table_offset_;
  const StridedOperand ids_;
  const StridedOperand updates_;
  const simd::LaneKernel load_;
  const simd::LaneKernel store_;
};

template <typename Visit>
absl::Status ScatterOperands::ForEachId(const Share& share, const Rect& area, OwnedRows owned,
                                        Visit visit) const {
  const int64_t limit = height();
  StridedOperand::Room room;
  std::array<int64_t, kScatterBlock> rows;
  std::array<int32_t, kScatterBlock> places;
  for (int64_t first = area.row; first < area.row + area.rows; first += kScatterBlock) {
    const int64_t length = std::min(kScatterBlock, area.row + area.rows - first);
    const Strip ids = ids_.Read(share, {first, length, 0, 1}, DType::kI64, room);
    const auto check_each = [&](auto take) {
#pragma GCC unroll 4
      for (int32_t i = 0; i < length; ++i) {
        __builtin_prefetch(ids.Row(i + kIdsAhead));
        int64_t row = *reinterpret_cast<const int64_t*>(ids.Row(i));
        if (static_cast<uint64_t>(row) >= static_cast<uint64_t>(limit)) [[unlikely]] {
          if (row >= 0 || row < -limit) return IndexOutOfRange(row, limit);
          row += limit;
        }
        take(row, i);
      }
      return absl::OkStatus();
    };
    if (owned.count == limit) {
      HP_RETURN_IF_ERROR(check_each([&](int64_t row, int32_t i) { visit(row, first + i); }));
      continue;
    }
    // A branch on the owner would be unpredictable, so the owned ids are first listed without one.
    int64_t kept = 0;
    HP_RETURN_IF_ERROR(check_each([&](int64_t row, int32_t i) {
      rows[kept] = row;
      places[kept] = i;
      kept += static_cast<uint64_t>(row - owned.first) < static_cast<uint64_t>(owned.count) ? 1 : 0;
    }));
    for (int64_t i = 0; i < kept; ++i) visit(rows[i], first + places[i]);
  }
  return absl::OkStatus();
}

template <typename Visit>
absl::Status ScatterOperands::ForEachUpdate(const Share& share, const Rect& area, OwnedRows owned,
                                            DType wanted, Visit visit) const {
  const int64_t columns = std::min(area.columns, kScatterBlock);
  const Grid blocks = updates_.IsInPlace(share, wanted)
                          ? Grid{area, area.rows, area.columns}
                          : Grid{area, kScatterBlock / columns, columns};
  StridedOperand::Room room;
  for (int64_t index = 0; index < blocks.size(); ++index) {
    const Rect block = blocks[index];
    const Strip updates = updates_.Read(share, block, wanted, room);
    const int64_t ahead = DivideUp(kIdsAhead, width());
    const auto run = [&](auto row_length, auto length) {
      return ForEachId(share, block, owned, [=](int64_t row, int64_t position) {
        __builtin_prefetch(updates.Row(position - block.row + ahead));
        visit(row * row_length + block.column, updates.Row(position - block.row), length);
      });
    };
    // A histogram gets a loop of its own, with no loop over columns in it.
    constexpr std::integral_constant<int64_t, 1> kOne;
    HP_RETURN_IF_ERROR(width() == 1 ? run(kOne, kOne) : run(width(), block.columns));
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cpu
