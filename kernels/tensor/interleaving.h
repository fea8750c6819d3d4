// The layout in which the CPU reads weights fastest. A product `x @ w.T` sums along the rows of
// `w`, with one row in each vector lane. So 16 rows form a group, which is stored transposed:
// element 0 of each row, then element 1 of each, and so on.
//
// A group takes the same memory as its rows do in row-major order. So a matrix can be converted in
// place, one group at a time, and can stay converted only in part.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfpipe {

// The first `groups` groups of some memory are interleaved, and the rest is row-major. An "index"
// is an element's place in row-major order, and its "position" is where it is stored.
struct Interleaving {
  static constexpr int64_t kRows = 16;

  int64_t element_bytes = 0;  // 1, 2 or 4
  int64_t row_length = 0;
  int64_t groups = 0;

  int64_t rows() const { return groups * kRows; }
  int64_t elements() const { return rows() * row_length; }
  int64_t bytes() const { return elements() * element_bytes; }
  int64_t group_bytes() const { return kRows * row_length * element_bytes; }

  int64_t PositionOf(int64_t row, int64_t column) const {
    if (row >= rows()) return row * row_length + column;
    return (row - row % kRows) * row_length + column * kRows + row % kRows;
  }

  // These two convert one more group, or one fewer, of the memory at `data`. `scratch` has room for
  // a group.
  void AddGroup(std::byte* data, std::byte* scratch);
  void RemoveGroup(std::byte* data, std::byte* scratch);
};

// Memory with at least one interleaved group.
struct InterleavedMemory {
  std::byte* data = nullptr;
  Interleaving layout;

  // The index of the element that would be at `address` in row-major order.
  int64_t IndexAt(const std::byte* address) const {
    return (address - data) / layout.element_bytes;
  }
  // Copies `count` elements, whose indices start at `first` and are `stride` apart.
  void Read(int64_t first, int64_t stride, int64_t count, std::byte* to) const;
  // Touches no other element, so that their readers can go on.
  void Write(int64_t first, int64_t count, const std::byte* from) const;
};

}  // namespace halfpipe
