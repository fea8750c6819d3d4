#include "kernels/cpu/tape/walk.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/simd/strided_copy.h"

namespace halfpipe::cpu {
namespace {

// Avoids a division, since sizes are powers of two.
int64_t ElementsIn(int64_t bytes, int64_t element_bytes) {
  return bytes >> std::countr_zero(static_cast<uint64_t>(element_bytes));
}

void Move(const Walk& walk, Region region, const Rect& block, Strip strip, bool to_strip) {
  const int64_t bytes = SizeOf(walk.dtype);
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    const simd::Patch walked{walk.Address(region, offset), walk.rows.stride(),
                             walk.columns.stride()};
    const simd::Patch dense{strip.Row(part.row) + part.column * bytes,
                            ElementsIn(strip.pitch, bytes), 1};
    simd::CopyPatch(to_strip ? walked : dense, to_strip ? dense : walked, part.rows, part.columns,
                    bytes);
  });
}

// The narrowest type that holds all the offsets of a layout.
DType IotaType(const Shape& shape, const Layout& layout) {
  double reach = std::abs(static_cast<double>(layout.offset));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    reach +=
        static_cast<double>(shape[axis] - 1) * std::abs(static_cast<double>(layout.strides[axis]));
  }
  return reach < 0x1p31 ? DType::kI32 : DType::kI64;
}

// Collects elements of type `Stored`, and converts each to a lane.
template <typename Stored, typename Convert>
void CollectConverted(const Walk& walk, Region from, const Rect& block, Strip to, Convert convert) {
  constexpr int64_t kStaged = 256;
  const int64_t step = walk.columns.stride();
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    for (int64_t row = 0; row < part.rows; ++row, offset += walk.rows.stride()) {
      const auto* elements = reinterpret_cast<const Stored*>(walk.Address(from, offset));
      auto* lanes = reinterpret_cast<decltype(convert(Stored()))*>(to.Row(part.row + row));
      if (from.interleaved == nullptr) {
        for (int64_t column = 0; column < part.columns; ++column) {
          lanes[part.column + column] = convert(elements[column * step]);
        }
        continue;
      }
      std::array<Stored, kStaged> staged;
      for (int64_t done = 0; done < part.columns; done += kStaged) {
        const int64_t count = std::min(kStaged, part.columns - done);
        from.interleaved->Read(offset + done * step - from.first, step, count,
                               reinterpret_cast<std::byte*>(staged.data()));
        std::transform(staged.begin(), staged.begin() + count, lanes + part.column + done, convert);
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

}  // namespace

Frame::Frame(const LoopNest& nest, bool always_even_rows) {
  // A block should hold at least this many elements to pay for its bookkeeping.
  // A map loses least by copying its operands instead, as it has no rows to keep together.
  const int64_t small_block = nest.row_rank == 0 ? 512 : 128;
  const Shape& shape = nest.shape;
  outer_rank = shape.size() - std::max(nest.row_rank, 1);
  for (size_t axis = outer_rank; axis < shape.size(); ++axis) columns *= shape[axis];
  if (nest.row_rank == 0) {
    // Short axes join the columns if a longer one then separates the rows. Strided copies go one
    // run of evenly spaced rows at a time.
    constexpr int64_t kUsualBlock = 2048;
    const auto run_of = [&](size_t rank, int64_t width) {
      return std::min(shape[rank - 1], kUsualBlock / width);
    };
    int64_t width = columns;
    for (size_t rank = outer_rank; rank > 1 && width * shape[rank - 1] < small_block;) {
      width *= shape[--rank];
      if (run_of(rank, width) <= run_of(outer_rank, columns)) continue;
      outer_rank = rank;
      columns = width;
    }
  }
  if (outer_rank <= 1) return;
  even_rows = always_even_rows || columns * shape[outer_rank - 1] >= small_block;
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

Walk::Walk(std::span<const Buffer> buffers, const LoopNest& nest, const Frame& frame, int index)
    : access(&nest.accesses[index]),
      index(index),
      dtype(access->buffer == kNoBuffer ? IotaType(nest.shape, access->layout)
                                        : buffers[access->buffer].dtype),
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
    case DType::kU8:
      return CollectConverted<uint8_t>(walk, from, block, to, [](uint8_t x) { return int64_t{x}; });
    case DType::kI8:
      return CollectConverted<int8_t>(walk, from, block, to, [](int8_t x) { return int64_t{x}; });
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

void WriteOffsets(const Walk& walk, const Rect& block, Strip to) {
  ForEachEvenPart(walk, block, [&](Rect part, int64_t offset) {
    for (int64_t row = 0; row < part.rows; ++row, offset += walk.rows.stride()) {
      simd::WriteSequence(to.Row(part.row + row) + part.column * SizeOf(walk.dtype), walk.dtype,
                          offset, walk.columns.stride(), part.columns);
    }
  });
}

void Splat(Strip from, int64_t element_bytes, const Rect& block, Strip to) {
  simd::CopyPatch({from.data, ElementsIn(from.pitch, element_bytes), 0},
                  {to.data, ElementsIn(to.pitch, element_bytes), 1}, block.rows, block.columns,
                  element_bytes);
}

}  // namespace halfpipe::cpu
