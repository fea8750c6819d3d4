#include "kernels/cpu/tape/lookahead.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "kernels/cpu/tape/gather.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// Some elements along one axis, in ascending order.
struct Steps {
  int64_t count = 1;
  int64_t stride = 0;

  int64_t reach() const { return (count - 1) * stride; }
};

// Moves `offset` to the lowest of the elements.
Steps Ascending(int64_t count, int64_t stride, int64_t& offset) {
  if (count == 1 || stride == 0) return {};
  if (stride < 0) offset += (count - 1) * stride;
  return {count, std::abs(stride)};
}

int64_t PlaceInLine(const std::byte* address) {
  return reinterpret_cast<intptr_t>(address) & (kCacheLineBytes - 1);
}

}  // namespace

[[gnu::always_inline]] inline void Lookahead::AddRun(const std::byte* start, int64_t bytes) {
  const int64_t before = PlaceInLine(start);
  const int64_t count = std::min(DivideUp(before + bytes, kCacheLineBytes), kMostLines - size_);
  const std::byte** line = &lines_[size_];
  size_ += count;
  for (int64_t i = 0; i < count; i += kLinesAtOnce) {
#pragma GCC unroll 4
    for (int64_t k = i; k < i + kLinesAtOnce; ++k) line[k] = start - before + k * kCacheLineBytes;
  }
}

// Inlined, since passing `runs` in memory would stall until all non-temporal stores have drained.
[[gnu::always_inline]] inline void Lookahead::AddRuns(const Runs& runs, int64_t shift,
                                                      bool ends_only) {
  for (int64_t i = 0; i < runs.count; ++i) {
    const std::byte* start = runs.start + (shift + i * runs.stride);
    if (!ends_only) {
      AddRun(start, runs.bytes);
      continue;
    }
    if (PlaceInLine(start) != 0) AddRun(start, 1);
    if (PlaceInLine(start + runs.bytes) != 0) AddRun(start + runs.bytes - 1, 1);
  }
}

// `part` has one row stride and one column stride, and starts at `offset`.
Lookahead::Runs Lookahead::RunsOf(const Walk& walk, Region region, const Rect& part,
                                  int64_t offset) {
  const int64_t bytes = SizeOf(walk.dtype);
  Steps inner = Ascending(part.columns, walk.columns.stride(), offset);
  Steps outer = Ascending(part.rows, walk.rows.stride(), offset);
  if (inner.count == 1 || (outer.count > 1 && outer.stride < inner.stride)) std::swap(inner, outer);
  int64_t run = inner.reach() + 1;
  if ((outer.stride - run) * bytes < kCacheLineBytes) run += std::exchange(outer, {}).reach();
  // Elements that share no line are loaded independently, and so overlap unaided.
  const int64_t count = inner.stride * bytes >= kCacheLineBytes ? 0 : outer.count;
  return {walk.Address(region, offset), run * bytes, count, outer.stride * bytes};
}

// Also makes `block` the pattern, if later blocks can be shifts of it.
void Lookahead::AddBlock(const Prefetch& prefetch, const Rect& block, Pattern& pattern) {
  const Walk& walk = program_.walks[prefetch.walk];
  const Region& region = regions_[prefetch.walk];
  const bool ends_only = prefetch.ends_only && region.is_whole;
  const bool repeats = walk.columns.is_even() && walk.IsEvenOver(block);
  const int64_t bytes = SizeOf(walk.dtype);
  // Listing many small parts takes longer than waiting for them.
  constexpr int64_t kLeastPartBytes = 1024;
  if (!repeats && std::min(walk.rows.RunFrom(0), block.rows) *
                          std::min(walk.columns.RunFrom(0), block.columns) * bytes <
                      kLeastPartBytes)
    return;
  ForEachEvenPart(walk, block, [&](const Rect& part, int64_t offset) {
    const Runs runs = RunsOf(walk, region, part, offset);
    AddRuns(runs, 0, ends_only);
    if (!repeats) return;
    pattern = {block,
               block.row + walk.rows.RunFrom(block.row),
               walk.rows.stride() * bytes,
               walk.columns.stride() * bytes,
               runs,
               ends_only};
  });
}

void Lookahead::AddGatheredRows(const Prefetch& prefetch, Rect block) {
  const Walk& walk = program_.walks[prefetch.walk];
  const Walk& source = program_.walks[program_.locations[prefetch.indices].index];
  const Indices indices{source.StripAt(regions_[source.index], block), source.dtype};
  const int64_t bytes = block.columns * SizeOf(walk.dtype);
  if (bytes < kCacheLineBytes || !GathersRuns(walk, regions_[walk.index], indices)) return;
  std::array<const std::byte*, 256> runs;
  block.rows = std::min(block.rows, std::ssize(runs));
  if (FindRuns(walk, regions_[walk.index], block, indices, runs.data())) return;  // reported later
  // The indices after these will be needed here, a block before the gather reads them.
  AddRun(indices.Row(block.rows), block.rows * SizeOf(source.dtype));
  for (const std::byte* run : std::span(runs).first(block.rows)) AddRun(run, bytes);
}

simd::CacheLines Lookahead::LinesOf(const Rect& block) {
  size_ = 0;
  for (size_t index = 0; index < program_.prefetches.size(); ++index) {
    const Prefetch& prefetch = program_.prefetches[index];
    Pattern& pattern = patterns_[index];
    const Rect& first = pattern.block;
    if (block.rows == first.rows && block.columns == first.columns && block.row >= first.row &&
        block.row + block.rows <= pattern.end_row) {
      AddRuns(pattern.runs,
              (block.row - first.row) * pattern.row_bytes +
                  (block.column - first.column) * pattern.column_bytes,
              pattern.ends_only);
    } else if (regions_[prefetch.walk].interleaved == nullptr) {
      prefetch.indices != 0 ? AddGatheredRows(prefetch, block) : AddBlock(prefetch, block, pattern);
    }
  }
  return std::span(lines_).first(size_);
}

}  // namespace halfpipe::cpu
