#include "kernels/tensor/interleaving.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

constexpr int64_t kGroupRows = Interleaving::kRows;

// Calls `visit` with an unsigned integer as large as an element.
template <typename Visit>
void VisitElement(const Interleaving& layout, Visit visit) {
  HP_DCHECK(layout.element_bytes == 1 || layout.element_bytes == 2 || layout.element_bytes == 4);
  if (layout.element_bytes == 1) return visit(uint8_t{});
  if (layout.element_bytes == 2) return visit(uint16_t{});
  visit(uint32_t{});
}

// Strides are in elements.
template <typename T>
void CopyStrided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                 int64_t count) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * int64_t{sizeof(T)},
                from + i * from_stride * int64_t{sizeof(T)}, sizeof(T));
  }
}

void ConvertGroup(const Interleaving& layout, std::byte* group, std::byte* scratch,
                  bool interleaves) {
  // A stretch of all 16 rows stays in L1.
  constexpr int64_t kStretch = 64;
  std::memcpy(scratch, group, layout.group_bytes());
  VisitElement(layout, [&]<typename T>(T) {
    for (int64_t column = 0; column < layout.row_length; column += kStretch) {
      const int64_t count = std::min(kStretch, layout.row_length - column);
      for (int64_t row = 0; row < kGroupRows; ++row) {
        const int64_t plain = (row * layout.row_length + column) * layout.element_bytes;
        const int64_t grouped = (column * kGroupRows + row) * layout.element_bytes;
        if (interleaves) {
          CopyStrided<T>(scratch + plain, 1, group + grouped, kGroupRows, count);
        } else {
          CopyStrided<T>(scratch + grouped, kGroupRows, group + plain, 1, count);
        }
      }
    }
  });
}

// Cuts consecutive elements into runs that are evenly spaced in memory. Calls `visit` with how many
// elements precede each run, and with its address, stride and length.
template <typename Visit>
void ForEachRun(const InterleavedMemory& memory, int64_t first, int64_t count, Visit visit) {
  const Interleaving& layout = memory.layout;
  int64_t row = first / layout.row_length;
  int64_t column = first % layout.row_length;
  for (int64_t done = 0; done < count; ++row, column = 0) {
    const bool is_interleaved = row < layout.rows();
    const int64_t length =
        std::min(count - done, is_interleaved ? layout.row_length - column : count);
    visit(done, memory.data + layout.PositionOf(row, column) * layout.element_bytes,
          is_interleaved ? kGroupRows : 1, length);
    done += length;
  }
}

}  // namespace

void Interleaving::AddGroup(std::byte* data, std::byte* scratch) {
  ConvertGroup(*this, data + bytes(), scratch, /*interleaves=*/true);
  ++groups;
}

void Interleaving::RemoveGroup(std::byte* data, std::byte* scratch) {
  HP_DCHECK(groups > 0);
  --groups;
  ConvertGroup(*this, data + bytes(), scratch, /*interleaves=*/false);
}

void InterleavedMemory::Read(int64_t first, int64_t stride, int64_t count, std::byte* to) const {
  VisitElement(layout, [&]<typename T>(T) {
    if (stride == 1) {
      return ForEachRun(*this, first, count,
                        [&](int64_t done, const std::byte* run, int64_t step, int64_t length) {
                          CopyStrided<T>(run, step, to + done * sizeof(T), 1, length);
                        });
    }
    // The row and the column advance separately, which saves a division for each element.
    const int64_t length = layout.row_length;
    const int64_t column_step = (stride % length + length) % length;
    const int64_t row_step = (stride - column_step) / length;
    int64_t row = first / length;
    int64_t column = first % length;
    for (int64_t i = 0; i < count; ++i, row += row_step, column += column_step) {
      if (column >= length) {
        column -= length;
        ++row;
      }
      std::memcpy(to + i * sizeof(T), data + layout.PositionOf(row, column) * sizeof(T), sizeof(T));
    }
  });
}

void InterleavedMemory::Write(int64_t first, int64_t count, const std::byte* from) const {
  VisitElement(layout, [&]<typename T>(T) {
    ForEachRun(*this, first, count,
               [&](int64_t done, std::byte* run, int64_t step, int64_t length) {
                 CopyStrided<T>(from + done * sizeof(T), 1, run, step, length);
               });
  });
}

}  // namespace halfpipe
