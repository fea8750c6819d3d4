#include "kernels/cpu/tape/gather.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "kernels/runtime/errors.h"
#include "kernels/simd/strided_copy.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::cpu {
namespace {

// How far `index` moves a load along `axis`, or nothing if it is out of range. A negative index
// counts from the end.
std::optional<int64_t> ShiftOf(int64_t index, BufferAxis axis) {
  if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(axis.size)) [[unlikely]] {
    if (index >= 0 || index < -axis.size) return std::nullopt;
    index += axis.size;
  }
  return index * axis.stride;
}

// These return an index that is out of range, if they meet one.
using BadIndex = std::optional<int64_t>;

BadIndex GatherRuns(const Walk& walk, Region from, const Rect& block, const Indices& indices,
                    Strip to, const simd::Traffic& traffic) {
  constexpr int64_t kChunk = 256;
  std::array<const std::byte*, kChunk> runs;
  simd::CacheLines lines = traffic.prefetch;
  for (int64_t first = 0; first < block.rows; first += kChunk) {
    const int64_t count = std::min(kChunk, block.rows - first);
    Indices chunk = indices;
    chunk.data = indices.Row(first);
    if (const BadIndex bad =
            FindRuns(walk, from, {block.row + first, count, block.column, block.columns}, chunk,
                     runs.data())) {
      return bad;
    }
    simd::CopyRuns(std::span(runs).first(count), block.columns * SizeOf(walk.dtype), to.Row(first),
                   to.pitch,
                   {simd::TakeShare(lines, count, block.rows - first), traffic.non_temporal});
  }
  return std::nullopt;
}

BadIndex GatherRows(const Walk& walk, Region from, const Rect& block, const Indices& indices,
                    Strip to) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const std::optional<int64_t> shift = ShiftOf(indices.OfRow(row), walk.access->gathered);
    if (!shift) return indices.OfRow(row);
    Region shifted = from;
    shifted.first -= *shift;
    Collect(walk, shifted, {block.row + row, 1, block.column, block.columns}, {to.Row(row)});
  }
  return std::nullopt;
}

// `read(offset, target)` copies one element of `kSize` bytes.
template <int64_t kSize, typename Index, typename Read>
BadIndex GatherElements(const Walk& walk, const Rect& block, Strip indices, Strip to,
                        simd::CacheLines prefetch, Read read) {
  constexpr int64_t kChunk = 32;
  simd::PacedPrefetch ahead(prefetch, block.rows * DivideUp(block.columns, kChunk));
  BadIndex bad;
  ForEachEvenPart(walk, block, [&](const Rect part, int64_t offset) {
    const BufferAxis axis = walk.access->gathered;
    const int64_t step = walk.columns.stride();
    for (int64_t row = part.row; row < part.row + part.rows && !bad;
         ++row, offset += walk.rows.stride()) {
      const Index* index = reinterpret_cast<const Index*>(indices.Row(row)) + part.column;
      std::byte* target = to.Row(row) + part.column * kSize;
      for (int64_t first = 0; first < part.columns; first += kChunk) {
        ahead.Tick();
        const int64_t end = std::min(first + kChunk, part.columns);
#pragma GCC unroll 4
        for (int64_t i = first; i < end; ++i) {
          const std::optional<int64_t> shift = ShiftOf(index[i], axis);
          if (!shift) [[unlikely]] {
            bad = index[i];
            return;
          }
          read(offset + i * step + *shift, target + i * kSize);
        }
      }
    }
  });
  return bad;
}

template <int64_t kSize, typename Index>
BadIndex GatherElements(const Walk& walk, Region from, const Rect& block, Strip indices, Strip to,
                        simd::CacheLines prefetch) {
  if (from.interleaved != nullptr) {
    return GatherElements<kSize, Index>(walk, block, indices, to, {},
                                        [from](int64_t offset, std::byte* target) {
                                          from.interleaved->Read(offset - from.first, 1, 1, target);
                                        });
  }
  return GatherElements<kSize, Index>(
      walk, block, indices, to, prefetch, [from](int64_t offset, std::byte* target) {
        std::memcpy(target, from.data + (offset - from.first) * kSize, kSize);
      });
}

}  // namespace

std::optional<int64_t> FindRuns(const Walk& walk, Region from, const Rect& block,
                                const Indices& indices, const std::byte** runs) {
  const int64_t bytes = SizeOf(walk.dtype);
  const BufferAxis axis{walk.access->gathered.size, walk.access->gathered.stride * bytes};
  const int64_t row_bytes = walk.rows.stride() * bytes;
  const Indices copy = indices;  // which the stores cannot alias
  for (int64_t row = 0; row < block.rows;) {
    const std::byte* start = walk.Address(from, walk.OffsetAt(block.row + row, block.column));
    for (const int64_t end = std::min(block.rows, row + walk.rows.RunFrom(block.row + row));
         row < end; ++row, start += row_bytes) {
      const std::optional<int64_t> shift = ShiftOf(copy.OfRow(row), axis);
      if (!shift) return copy.OfRow(row);
      runs[row] = start + *shift;
    }
  }
  return std::nullopt;
}

absl::Status Gather(const Walk& walk, Region from, const Rect& block, const Indices& indices,
                    Strip to, const simd::Traffic& traffic) {
  BadIndex bad;
  if (GathersRuns(walk, from, indices)) {
    bad = GatherRuns(walk, from, block, indices, to, traffic);
  } else if (indices.per_element) {
    bad = VisitDType(walk.dtype, [&]<typename T>(T) {
      return indices.dtype == DType::kI32 ? GatherElements<sizeof(T), int32_t>(
                                                walk, from, block, indices, to, traffic.prefetch)
                                          : GatherElements<sizeof(T), int64_t>(
                                                walk, from, block, indices, to, traffic.prefetch);
    });
  } else {
    bad = GatherRows(walk, from, block, indices, to);
  }
  return bad ? IndexOutOfRange(*bad, walk.access->gathered.size) : absl::OkStatus();
}

}  // namespace halfpipe::cpu
