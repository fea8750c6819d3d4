#include "kernels/cpu/tape/block_runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <optional>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/tape/concat.h"
#include "kernels/cpu/tape/gather.h"
#include "kernels/cpu/tape/hoist.h"
#include "kernels/runtime/errors.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/simd/non_temporal.h"
#include "kernels/simd/rank/contains.h"

namespace halfpipe::cpu {
namespace {

Rect ExtentOf(Spread spread, Rect block) {
  if (spread < Spread::kPerElement) block.columns = 1;
  if (spread < Spread::kPerRow) block.rows = 1;
  return block;
}

void LookUpKeys(const Walk& walk, Region region, Rect block, Strip keys, Strip found,
                simd::CacheLines prefetch) {
  const std::span set(reinterpret_cast<const int64_t*>(walk.Address(region, 0)),
                      walk.access->gathered.size);
  const bool is_dense =
      keys.pitch == block.columns * kBytes<int64_t> && found.pitch == block.columns * kBytes<float>;
  if (is_dense) block.columns *= std::exchange(block.rows, 1);
  for (int64_t row = 0; row < block.rows; ++row) {
    simd::Contains(set, std::span(reinterpret_cast<const int64_t*>(keys.Row(row)), block.columns),
                   reinterpret_cast<float*>(found.Row(row)),
                   simd::TakeShare(prefetch, 1, block.rows - row));
  }
}

}  // namespace

BlockRunner::~BlockRunner() {
  if (needs_fence_) simd::FinishNonTemporalCopies();
}

absl::Status BlockRunner::Start(const BandMemory& memory) {
  // One allocation, in which each array starts on a cache line.
  int64_t bytes = 0;
  const auto reserve = [&bytes](int64_t more) {
    return std::exchange(bytes, bytes + RoundUp(more, kCacheLineBytes));
  };
  const int64_t counts = reserve(std::ssize(program_.operations) * kBytes<int64_t>);
  const int64_t places = reserve(std::ssize(program_.locations) * kBytes<Place>);
  const int64_t regions = reserve(std::ssize(program_.walks) * kBytes<Region>);
  const int64_t registers = reserve(program_.register_bytes);
  const int64_t rows =
      reserve(program_.caller_accumulates ? program_.block_rows * kBytes<std::byte*> : 0);
  const int64_t lookahead = reserve(program_.prefetches.empty() ? 0 : kBytes<Lookahead>);
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(std::byte* const start, scratch.Get<std::byte>(bytes));
  flat_counts_ = reinterpret_cast<int64_t*>(start + counts);
  places_ = reinterpret_cast<Place*>(start + places);
  regions_ = reinterpret_cast<Region*>(start + regions);
  registers_ = start + registers;
  row_addresses_ = reinterpret_cast<const std::byte**>(start + rows);
  if (!program_.prefetches.empty())
    lookahead_ = new (start + lookahead) Lookahead(program_, regions_);

  std::ranges::transform(program_.locations, places_,
                         [&](const Location& location) { return PlaceOf(location); });

  bool stages = false;
  for (const int index : program_.buffer_walks) {
    regions_[index] = memory.RegionOf(index);
    stages |= regions_[index].interleaved != nullptr;
  }
  if (!stages) return absl::OkStatus();
  int64_t staged_bytes = 0;
  for (const Location& location : program_.locations) {
    if (IsStaged(location)) staged_bytes += StagedBytes(location);
  }
  thread_local Scratch staging;
  HP_ASSIGN_OR_RETURN(staging_, staging.Get<std::byte>(staged_bytes));
  return absl::OkStatus();
}

absl::Status BlockRunner::Run(const Rect& block, const Rect& next) {
  HP_DCHECK(block.rows <= program_.block_rows && block.rows * block.columns <= most_lanes());
  const bool is_resized = block.rows != last_.rows || block.columns != last_.columns;
  const bool leaves_plane = block.row < plane_begin_ || block.row >= plane_end_;
  const bool keeps_hoisted =
      !is_resized && !leaves_plane &&
      (HasLongRows(program_.frame) ? block.row == last_.row : block.column == last_.column);
  last_.row = block.row;
  last_.column = block.column;
  if (is_resized) Fit(block);
  if (leaves_plane) EnterPlane(block.row);
  for (const int location : program_.moving_locations) {
    Place& place = places_[location];
    place.data = place.origin + ((block.row - plane_begin_) * place.row_bytes +
                                 (block.column - area_.column) * place.column_bytes);
  }
  if (staging_ != nullptr) Stage(block);
  simd::CacheLines lines;
  if (lookahead_ != nullptr && next.rows > 0) lines = lookahead_->LinesOf(next);
  int64_t effort_left = program_.effort;
  const int64_t* flat_count = flat_counts_;
  for (const Operation& operation : program_.operations) {
    const simd::Traffic traffic{simd::TakeShare(lines, operation.effort, effort_left)};
    effort_left -= operation.effort;
    const int64_t count = *flat_count++;
    if (operation.is_hoisted && keeps_hoisted) continue;
    if (count == 0) {
      HP_RETURN_IF_ERROR(RunOther(operation, block, traffic.prefetch));
    } else if (operation.non_temporal || operation.kind == Operation::Kind::kRun) {
      RunKernel(operation, 1, count, traffic.prefetch);
    } else {
      const auto address = [&](int index) { return places_[operation.locations[index]].data; };
      operation.kernel(address(0), address(1), address(2), address(3), count, traffic);
    }
  }
  unfetched_ = lines;
  return absl::OkStatus();
}

// The loops cannot read an interleaved weight in place, so each block of it is copied first.
bool BlockRunner::IsStaged(const Location& location) const {
  return location.kind == Location::Kind::kMemory &&
         regions_[location.index].interleaved != nullptr;
}

int64_t BlockRunner::StagedBytes(const Location& location) const {
  return RoundUp(program_.LanesOf(location.spread) * SizeOf(location.dtype), kCacheLineBytes);
}

void BlockRunner::Stage(const Rect& block) {
  std::byte* next = staging_;
  for (const int index : program_.moving_locations) {
    const Location& location = program_.locations[index];
    if (!IsStaged(location)) continue;
    places_[index].data = std::exchange(next, next + StagedBytes(location));
    Collect(program_.walks[location.index], regions_[location.index],
            ExtentOf(location.spread, block), places_[index]);
  }
}

// Within a plane of the frame, each address in a buffer moves by fixed strides.
void BlockRunner::EnterPlane(int64_t row) {
  plane_begin_ = row;
  plane_end_ = row - row % program_.frame.plane_rows + program_.frame.plane_rows;
  for (const int index : program_.moving_locations) {
    const Location& location = program_.locations[index];
    Place& place = places_[index];
    if (location.kind == Location::Kind::kSupplied) {
      place.origin = supplied_[location.index].Row(row - area_.row);
    } else {
      const Walk& walk = program_.walks[location.index];
      place.origin = walk.Address(regions_[location.index], walk.OffsetAt(row, area_.column));
    }
  }
}

// Sets what is the same for every block.
BlockRunner::Place BlockRunner::PlaceOf(const Location& location) const {
  Place place{.spread = location.spread, .element_bytes = SizeOf(location.dtype)};
  switch (location.kind) {
    case Location::Kind::kRegister:
      place.data = registers_ + location.index;
      break;
    case Location::Kind::kMemory:
      place.row_bytes = program_.walks[location.index].rows.stride() * place.element_bytes;
      place.column_bytes = program_.walks[location.index].columns.stride() * place.element_bytes;
      break;
    case Location::Kind::kSupplied:
      place.row_bytes = supplied_[location.index].pitch;
      place.column_bytes = location.spread == Spread::kPerElement ? place.element_bytes : 0;
      break;
    case Location::Kind::kFixed:
      place.data = static_cast<std::byte*>(const_cast<void*>(location.fixed));
      break;
  }
  place.pitch = place.row_bytes;
  return place;
}

// Works out what all blocks of this size have in common: the pitches of copies, and which
// operations need only one call.
void BlockRunner::Fit(const Rect& block) {
  last_ = block;
  for (size_t index = 0; index < program_.locations.size(); ++index) {
    const Location& location = program_.locations[index];
    const bool is_copy = location.kind == Location::Kind::kRegister || IsStaged(location);
    if (!is_copy || location.spread == Spread::kUniform) continue;
    places_[index].pitch = ExtentOf(location.spread, block).columns * places_[index].element_bytes;
  }
  std::ranges::transform(program_.operations, flat_counts_, [&](const Operation& operation) {
    const Rect extent = ExtentOf(operation.spread, block);
    const auto is_flat = [&](int location) {
      const Place& place = places_[location];
      return place.pitch ==
             (place.spread == operation.spread ? extent.columns * place.element_bytes : 0);
    };
    const bool is_one_call =
        (operation.kind == Operation::Kind::kKernel || operation.kind == Operation::Kind::kRun) &&
        (extent.rows == 1 || std::ranges::all_of(operation.locations, is_flat));
    return is_one_call ? extent.rows * extent.columns : 0;
  });
}

// A part of a buffer that is streamed to the client stays in cache.
bool BlockRunner::BypassesCaches(const Operation& operation) {
  const bool copies = operation.kind == Operation::Kind::kNonTemporalStore;
  if (!copies && !operation.non_temporal) return false;
  const int64_t walk = copies ? operation.walk : program_.locations[operation.locations[0]].index;
  needs_fence_ |= regions_[walk].is_whole;
  return regions_[walk].is_whole;
}

// Calls the loop of a kKernel or kRun for elements `begin` to `end` of a row.
[[gnu::always_inline]] inline void BlockRunner::Call(const Operation& operation, int64_t row,
                                                     int64_t begin, int64_t end,
                                                     const simd::Traffic& traffic) const {
  const auto address = [&](size_t index) {
    const Place& place = places_[operation.locations[index]];
    return place.Row(row) + (place.spread == operation.spread ? begin * place.element_bytes : 0);
  };
  if (operation.kind == Operation::Kind::kKernel) {
    return operation.kernel(address(0), address(1), address(2), address(3), end - begin, traffic);
  }
  std::array<const void*, simd::Run::kMostOperands> operands;
  for (size_t i = 0; i < operands.size() && operation.locations[i + 1] != 0; ++i)
    operands[i] = address(i + 1);
  program_.run_kernel(address(0), operation.run, operands.data(), end - begin, traffic);
}

// For `rows` rows of `count` elements.
void BlockRunner::RunKernel(const Operation& operation, int64_t rows, int64_t count,
                            simd::CacheLines prefetch) {
  if (!BypassesCaches(operation)) {
    for (int64_t row = 0; row < rows; ++row) {
      Call(operation, row, 0, count, {simd::TakeShare(prefetch, 1, rows - row)});
    }
    return;
  }
  const Place& out = places_[operation.locations[0]];
  const int shift = std::countr_zero(static_cast<uint64_t>(out.element_bytes));
  for (int64_t row = 0; row < rows; ++row) {
    // Only whole cache lines can bypass the caches.
    const auto address = reinterpret_cast<intptr_t>(out.Row(row));
    const int64_t head = std::min(count, (-address & (kCacheLineBytes - 1)) >> shift);
    const int64_t tail = head + ((count - head) & -(kCacheLineBytes >> shift));
    if (head > 0) Call(operation, row, 0, head, {});
    if (tail > head)
      Call(operation, row, head, tail,
           {simd::TakeShare(prefetch, 1, rows - row), /*non_temporal=*/true});
    if (count > tail) Call(operation, row, tail, count, {});
  }
}

void BlockRunner::Reduce(const Operation& operation, const Rect& block, simd::CacheLines prefetch) {
  Place& out = places_[operation.locations[0]];
  const Place& in = places_[operation.locations[1]];
  if (block.columns <= program_.segment && in.pitch == block.columns * in.element_bytes) {
    return operation.reduce(out.data, in.data, block.rows, block.columns, {prefetch});
  }
  const int64_t length = std::min(program_.segment, block.columns);
  const int64_t whole = block.columns / length;
  const int64_t rest = block.columns - whole * length;
  out.pitch = (whole + (rest > 0 ? 1 : 0)) * out.element_bytes;
  for (int64_t row = 0; row < block.rows; ++row) {
    operation.reduce(out.Row(row), in.Row(row), whole, length,
                     {simd::TakeShare(prefetch, 1, block.rows - row)});
    if (rest == 0) continue;
    operation.reduce(out.Row(row) + whole * out.element_bytes,
                     in.Row(row) + whole * length * in.element_bytes, 1, rest);
  }
}

absl::Status BlockRunner::Gather(const Operation& operation, const Rect& extent,
                                 simd::CacheLines prefetch) {
  const Walk& walk = program_.walks[operation.walk];
  const Region region = regions_[operation.walk];
  const Location& source = program_.locations[operation.locations[1]];
  const Indices indices{places_[operation.locations[1]], source.dtype,
                        source.spread == operation.spread};
  if (operation.lends_rows && GathersRuns(walk, region, indices)) {
    has_lent_rows_ = true;
    const std::optional<int64_t> bad = FindRuns(walk, region, extent, indices, row_addresses_);
    return bad ? IndexOutOfRange(*bad, walk.access->gathered.size) : absl::OkStatus();
  }
  return cpu::Gather(walk, region, extent, indices, places_[operation.locations[0]],
                     {prefetch, BypassesCaches(operation)});
}

std::span<const std::byte* const> BlockRunner::RowsOf(int index) {
  const Strip rows = result(index);
  if (!has_lent_rows_) {
    for (int64_t row = 0; row < last_.rows; ++row) row_addresses_[row] = rows.Row(row);
  }
  return {row_addresses_, static_cast<size_t>(last_.rows)};
}

void BlockRunner::StoreNonTemporal(const Operation& operation, const Rect& block,
                                   simd::CacheLines prefetch) {
  const Place& in = places_[operation.locations[1]];
  const Walk& walk = program_.walks[operation.walk];
  const Region region = regions_[operation.walk];
  if (!BypassesCaches(operation)) return Scatter(walk, in, block, region);
  const Strip out = walk.StripAt(region, block);
  const int64_t bytes = block.columns * in.element_bytes;
  if (out.pitch == bytes && in.pitch == bytes) {
    return simd::NonTemporalCopy(out.data, in.data, block.rows * bytes, prefetch);
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    simd::NonTemporalCopy(out.Row(row), in.Row(row), bytes,
                          simd::TakeShare(prefetch, 1, block.rows - row));
  }
}

// Where a part's memory already looks as the register would, later operations read it there.
void BlockRunner::CollectParts(const Operation& operation, const Rect& extent) {
  const ConcatReader concat{program_.walks, regions_, operation.walk,
                            program_.concats[operation.concat]};
  const Location& location = program_.locations[operation.locations[0]];
  Place& out = places_[operation.locations[0]];
  out.data = concat.DenseAddress(extent, location.dtype);
  if (out.data != nullptr) return;
  out.data = registers_ + location.index;
  concat.Collect(extent, location.dtype, out);
}

void BlockRunner::Transpose(const Operation& operation, const Rect& extent) const {
  const Walk& walk = program_.walks[operation.walk];
  if (!walk.IsEvenOver(extent)) {
    return CollectLanes(walk, regions_[operation.walk], extent, places_[operation.locations[0]]);
  }
  const simd::Matrix from =
      walk.MatrixAt(regions_[operation.walk], walk.OffsetAt(extent.row, extent.column),
                    walk.rows.stride(), walk.columns.stride());
  // The hardware prefetcher does not predict the next block, whose lines are far apart.
  simd::Prefetcher ahead =
      from.From(0, extent.columns)
          .PrefetcherFor(extent.rows, extent.columns,
                         extent.rows * extent.columns / simd::kElementsPerTick);
  simd::WidenMatrix(from, extent.rows, extent.columns,
                    reinterpret_cast<float*>(places_[operation.locations[0]].data), extent.columns,
                    ahead);
}

// Runs any operation that is not one plain call of an elementwise loop.
absl::Status BlockRunner::RunOther(const Operation& operation, const Rect& block,
                                   simd::CacheLines prefetch) {
  const Rect extent = ExtentOf(operation.spread, block);
  const Place& out = places_[operation.locations[0]];
  const Place& in = places_[operation.locations[1]];
  const int walk = operation.walk;
  switch (operation.kind) {
    case Operation::Kind::kKernel:
    case Operation::Kind::kRun:
      RunKernel(operation, extent.rows, extent.columns, prefetch);
      break;
    case Operation::Kind::kReduce:
      Reduce(operation, block, prefetch);
      break;
    case Operation::Kind::kSplat:
      Splat(in, in.element_bytes, extent, out);
      break;
    case Operation::Kind::kCollect:
      Collect(program_.walks[walk], regions_[walk], extent, out);
      break;
    case Operation::Kind::kTranspose:
      Transpose(operation, extent);
      break;
    case Operation::Kind::kCollectParts:
      CollectParts(operation, extent);
      break;
    case Operation::Kind::kGather:
      return Gather(operation, extent, prefetch);
    case Operation::Kind::kContains:
      LookUpKeys(program_.walks[walk], regions_[walk], extent, in, out, prefetch);
      break;
    case Operation::Kind::kOffsets:
      WriteOffsets(program_.walks[walk], extent, out);
      break;
    case Operation::Kind::kScatter:
      Scatter(program_.walks[walk], in, extent, regions_[walk]);
      break;
    case Operation::Kind::kNonTemporalStore:
      StoreNonTemporal(operation, extent, prefetch);
      break;
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cpu
