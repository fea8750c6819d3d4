#include "kernels/cpu/tape/walk.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/runtime/errors.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// Calls `visitor` with an unsigned integer of `bytes` bytes.
template <typename Visitor>
decltype(auto) VisitSize(int64_t bytes, Visitor visitor) {
  if (bytes == 1) return visitor(uint8_t{});
  if (bytes == 2) return visitor(uint16_t{});
  if (bytes == 4) return visitor(uint32_t{});
  HP_DCHECK(bytes == 8);
  return visitor(uint64_t{});
}

// A two-dimensional strided array. Strides are in bytes.
struct Patch {
  std::byte* data;
  int64_t row_stride;
  int64_t column_stride;
};

template <size_t kBytes>
void CopyPatch(Patch from, Patch to, int64_t rows, int64_t columns) {
  constexpr int64_t kShortRun = 8;
  if (from.column_stride == kBytes && to.column_stride == kBytes && columns >= kShortRun) {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to.data + row * to.row_stride, from.data + row * from.row_stride,
                  columns * kBytes);
    }
    return;
  }
  if (columns < kShortRun && rows > columns) {
    std::swap(rows, columns);
    std::swap(from.row_stride, from.column_stride);
    std::swap(to.row_stride, to.column_stride);
  }
  // A transposing copy goes 8 columns at a time, whose cache lines fit L1 even if they all map to
  // one set.
  const auto crosses = [](const Patch& patch) {
    return std::abs(patch.column_stride) > std::max(std::abs(patch.row_stride), kCacheLineBytes);
  };
  const int64_t width = crosses(from) || crosses(to) ? kShortRun : columns;
  for (int64_t first = 0; first < columns; first += width) {
    const int64_t end = std::min(first + width, columns);
    for (int64_t row = 0; row < rows; ++row) {
      const std::byte* source = from.data + row * from.row_stride;
      std::byte* target = to.data + row * to.row_stride;
#pragma GCC unroll 4
      for (int64_t column = first; column < end; ++column) {
        std::memcpy(target + column * to.column_stride, source + column * from.column_stride,
                    kBytes);
      }
    }
  }
}

void Move(const Walk& walk, Region region, const Rect& block, Strip strip, bool to_strip) {
  VisitSize(SizeOf(walk.dtype), [&]<typename T>(T) {
    constexpr int64_t kBytes = sizeof(T);
    ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
      const Patch walked{walk.Address(region, offset), walk.rows.stride() * kBytes,
                         walk.columns.stride() * kBytes};
      const Patch dense{strip.Row(part.row) + part.column * kBytes, strip.pitch, kBytes};
      CopyPatch<kBytes>(to_strip ? walked : dense, to_strip ? dense : walked, part.rows,
                        part.columns);
    });
  });
}

// Collects elements of type `Stored`, and converts each to a lane.
template <typename Stored, typename Convert>
void CollectConverted(const Walk& walk, Region from, const Rect& block, Strip to, Convert convert) {
  const int64_t step = walk.columns.stride();
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    for (int64_t row = 0; row < part.rows; ++row, offset += walk.rows.stride()) {
      const auto* elements = reinterpret_cast<const Stored*>(walk.Address(from, offset));
      auto* lanes = reinterpret_cast<decltype(convert(Stored()))*>(to.Row(part.row + row));
      for (int64_t column = 0; column < part.columns; ++column) {
        lanes[part.column + column] = convert(elements[column * step]);
      }
    }
  });
}

void CollectFloats(const Walk& walk, Region from, const Rect& block, Strip to) {
  simd::Prefetcher none;
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    const simd::Matrix matrix =
        walk.MatrixAt(from, offset, walk.rows.stride(), walk.columns.stride());
    simd::WidenMatrix(matrix, part.rows, part.columns,
                      reinterpret_cast<float*>(to.Row(part.row)) + part.column,
                      to.pitch / kBytes<float>, none);
  });
}

int64_t IndexAt(Strip indices, int64_t row, int64_t column) {
  return reinterpret_cast<const int64_t*>(indices.Row(row))[column];
}

}  // namespace

Frame::Frame(const LoopNest& nest, bool always_even_rows) {
  // A block should hold at least this many elements to pay for its bookkeeping.
  constexpr int64_t kSmallBlock = 128;
  const Shape& shape = nest.shape;
  outer_rank = shape.size() - std::max(nest.row_rank, 1);
  for (size_t axis = outer_rank; axis < shape.size(); ++axis) columns *= shape[axis];
  if (nest.row_rank == 0) {
    while (outer_rank > 1 && columns * shape[outer_rank - 1] < kSmallBlock) {
      columns *= shape[--outer_rank];
    }
  }
  if (outer_rank <= 1) return;
  even_rows = always_even_rows || columns * shape[outer_rank - 1] >= kSmallBlock;
  if (even_rows) plane_rows = shape[outer_rank - 1];
}

Axes::Axes(const Shape& shape, const Shape& strides, size_t begin, size_t end) {
  for (size_t axis = begin; axis < end; ++axis) {
    if (shape[axis] == 1) continue;
    if (!axes_.empty() && axes_.back().stride == shape[axis] * strides[axis]) {
      axes_.back() = {axes_.back().size * shape[axis], strides[axis]};
    } else {
      axes_.push_back({shape[axis], strides[axis]});
    }
  }
  if (axes_.empty()) axes_.emplace_back();
}

int64_t Axes::UnevenOffsetAt(int64_t index) const {
  int64_t offset = 0;
  for (size_t axis = axes_.size() - 1; axis > 0; --axis) {
    offset += index % axes_[axis].size * axes_[axis].stride;
    index /= axes_[axis].size;
  }
  return offset + index * axes_[0].stride;
}

Walk::Walk(const Plan& plan, const LoopNest& nest, const Frame& frame, int index)
    : access(&nest.accesses[index]),
      index(index),
      dtype(access->buffer == kNoBuffer ? DType::kI64 : plan.buffers[access->buffer].dtype),
      rows(nest.shape, access->layout.strides, 0, frame.outer_rank),
      columns(nest.shape, access->layout.strides, frame.outer_rank, nest.shape.size()) {}

void Collect(const Walk& walk, Region from, const Rect& block, Strip to) {
  if (from.interleaved == nullptr) return Move(walk, from, block, to, /*to_strip=*/true);
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    for (int64_t row = 0; row < part.rows; ++row, offset += walk.rows.stride()) {
      from.interleaved->Read(offset - from.first, walk.columns.stride(), part.columns,
                             to.Row(part.row + row) + part.column * SizeOf(walk.dtype));
    }
  });
}

void CollectLanes(const Walk& walk, Region from, const Rect& block, Strip to) {
  switch (walk.dtype) {
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      return CollectFloats(walk, from, block, to);
    case DType::kI32:
      return CollectConverted<int32_t>(walk, from, block, to, [](int32_t x) { return int64_t{x}; });
    case DType::kI64:
      return Collect(walk, from, block, to);
    case DType::kBool:
      return CollectConverted<uint8_t>(walk, from, block, to,
                                       [](uint8_t byte) { return byte != 0 ? 1.0F : 0.0F; });
  }
}

void Scatter(const Walk& walk, Strip from, const Rect& block, Region to) {
  Move(walk, to, block, from, /*to_strip=*/false);
}

absl::Status Gather(const Walk& walk, Region from, const Rect& block, Strip indices,
                    bool index_per_element, Strip to) {
  const int64_t limit = walk.access->gathered.size;
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t column = 0; column < (index_per_element ? block.columns : 1); ++column) {
      const int64_t index = IndexAt(indices, row, column);
      if (index < -limit || index >= limit) return IndexOutOfRange(index, limit);
    }
  }
  const auto shift = [&](int64_t row, int64_t column) {
    const int64_t index = IndexAt(indices, row, column);
    return (index < 0 ? index + limit : index) * walk.access->gathered.stride;
  };
  if (!index_per_element) {
    for (int64_t row = 0; row < block.rows; ++row) {
      Region shifted = from;
      shifted.first -= shift(row, 0);
      Collect(walk, shifted, {block.row + row, 1, block.column, block.columns}, {to.Row(row)});
    }
    return absl::OkStatus();
  }
  VisitSize(SizeOf(walk.dtype), [&]<typename T>(T) {
    ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
      const int64_t step = walk.columns.stride();
      for (int64_t row = part.row; row < part.row + part.rows; ++row) {
        int64_t at = offset - from.first + (row - part.row) * walk.rows.stride();
        for (int64_t column = part.column; column < part.column + part.columns;
             ++column, at += step) {
          std::byte* target = to.Row(row) + column * sizeof(T);
          if (from.interleaved != nullptr) [[unlikely]] {
            from.interleaved->Read(at + shift(row, column), 1, 1, target);
          } else {
            std::memcpy(target, from.data + (at + shift(row, column)) * sizeof(T), sizeof(T));
          }
        }
      }
    });
  });
  return absl::OkStatus();
}

void WriteOffsets(const Walk& walk, const Rect& block, Strip to) {
  const int64_t step = walk.columns.stride();
  ForEachEvenPart(walk, block, [&](Rect part, int64_t offset) {
    for (int64_t row = 0; row < part.rows; ++row, offset += walk.rows.stride()) {
      int64_t* lanes = reinterpret_cast<int64_t*>(to.Row(part.row + row)) + part.column;
      for (int64_t column = 0; column < part.columns; ++column)
        lanes[column] = offset + column * step;
    }
  });
}

void Splat(Strip from, int64_t element_bytes, const Rect& block, Strip to) {
  const int64_t columns = block.columns;
  VisitSize(element_bytes, [&]<typename T>(T value) {
    for (int64_t row = 0; row < block.rows; ++row) {
      std::memcpy(&value, from.Row(row), sizeof(T));
      std::byte* target = to.Row(row);
      for (int64_t column = 0; column < columns; ++column) {
        std::memcpy(target + column * sizeof(T), &value, sizeof(T));
      }
    }
  });
}

}  // namespace halfpipe::cpu
