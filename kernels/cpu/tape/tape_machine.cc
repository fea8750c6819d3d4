#include "kernels/cpu/tape/tape_machine.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/tape/concat.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/simd/non_temporal.h"

namespace halfpipe::cpu {
namespace {

// A Location resolved to an address and a pitch for the current block.
struct Place : Strip {
  Spread spread;
  int64_t element_bytes;
};

class Machine {
 public:
  Machine(const TapeProgram& program, const Rect& area, std::span<const Strip> supplied)
      : program_(program), area_(area), supplied_(supplied) {}
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine() {
    if (needs_fence_) simd::FinishNonTemporalCopies();
  }

  absl::Status Start(const BandMemory& memory) {
    // One allocation, in which each array starts on a cache line.
    int64_t bytes = 0;
    const auto reserve = [&bytes](int64_t more) {
      return std::exchange(bytes, bytes + RoundUp(more, kCacheLineBytes));
    };
    const int64_t counts = reserve(std::ssize(program_.operations) * kBytes<int64_t>);
    const int64_t places = reserve(std::ssize(program_.locations) * kBytes<Place>);
    const int64_t regions = reserve(std::ssize(program_.walks) * kBytes<Region>);
    const int64_t registers = reserve(program_.register_bytes);
    thread_local Scratch scratch;
    HP_ASSIGN_OR_RETURN(std::byte* const start, scratch.Get<std::byte>(bytes));
    flat_counts_ = reinterpret_cast<int64_t*>(start + counts);
    places_ = reinterpret_cast<Place*>(start + places);
    regions_ = reinterpret_cast<Region*>(start + regions);
    registers_ = start + registers;

    bool stages = false;
    for (const int index : program_.buffer_walks) {
      regions_[index] = memory.RegionOf(index);
      stages |= regions_[index].interleaved != nullptr;
    }
    if (!stages) return absl::OkStatus();
    const auto is_staged = [&](const Location& location) { return IsStaged(location); };
    const int64_t count = std::ranges::count_if(program_.locations, is_staged);
    thread_local Scratch staging;
    HP_ASSIGN_OR_RETURN(staging_, staging.Get<std::byte>(count * staged_bytes()));
    return absl::OkStatus();
  }

  absl::Status Run(const Rect& block, ResultSink sink) {
    if (block.rows != fitted_.rows || block.columns != fitted_.columns) Fit(block);
    for (const int location : program_.moving_locations) {
      places_[location].data = Locate(program_.locations[location], block).data;
    }
    if (staging_ != nullptr) Stage(block);
    const int64_t* flat_count = flat_counts_;
    for (const Operation& operation : program_.operations) {
      if (const int64_t count = *flat_count++; count > 0) {
        const auto [out, a, b, c] = operation.locations;
        operation.kernel(places_[out].data, places_[a].data, places_[b].data, places_[c].data,
                         count);
      } else if (operation.kind == Operation::Kind::kKernel) {
        RunByRows(operation, ExtentOf(operation.spread, block));
      } else if (operation.kind == Operation::Kind::kReduce) {
        Reduce(operation, block);
      } else if (operation.kind == Operation::Kind::kNonTemporalStore) {
        StoreNonTemporal(operation, block);
      } else if (operation.kind == Operation::Kind::kCollectParts) {
        CollectParts(operation, ExtentOf(operation.spread, block));
      } else {
        HP_RETURN_IF_ERROR(Move(operation, ExtentOf(operation.spread, block)));
      }
    }
    for (int index = 0; index < std::ssize(program_.results); ++index) {
      sink(block, index, places_[program_.results[index]]);
    }
    return absl::OkStatus();
  }

 private:
  static Rect ExtentOf(Spread spread, Rect block) {
    if (spread < Spread::kPerElement) block.columns = 1;
    if (spread < Spread::kPerRow) block.rows = 1;
    return block;
  }

  // The loops cannot read an interleaved weight in place, so each block of it is copied first.
  bool IsStaged(const Location& location) const {
    return location.kind == Location::Kind::kMemory &&
           regions_[location.index].interleaved != nullptr;
  }
  int64_t staged_bytes() const {
    return RoundUp(program_.block_lanes * kBytes<float>, kCacheLineBytes);
  }

  void Stage(const Rect& block) {
    std::byte* next = staging_;
    for (const int index : program_.moving_locations) {
      const Location& location = program_.locations[index];
      if (!IsStaged(location)) continue;
      places_[index].data = std::exchange(next, next + staged_bytes());
      Collect(program_.walks[location.index], regions_[location.index],
              ExtentOf(location.spread, block), places_[index]);
    }
  }

  // Works out what all blocks of this size have in common: pitches, and which operations need only
  // one call.
  void Fit(const Rect& block) {
    fitted_ = block;
    for (size_t index = 0; index < program_.locations.size(); ++index) {
      const Location& location = program_.locations[index];
      places_[index] = {Locate(location, block), location.spread, SizeOf(location.dtype)};
      if (IsStaged(location) && location.spread != Spread::kUniform) {
        places_[index].pitch = ExtentOf(location.spread, block).columns * SizeOf(location.dtype);
      }
    }
    std::ranges::transform(program_.operations, flat_counts_, [&](const Operation& operation) {
      const Rect extent = ExtentOf(operation.spread, block);
      const auto is_flat = [&](int location) {
        const Place& place = places_[location];
        return place.pitch ==
               (place.spread == operation.spread ? extent.columns * place.element_bytes : 0);
      };
      const bool is_one_call =
          operation.kind == Operation::Kind::kKernel &&
          (extent.rows == 1 || std::ranges::all_of(operation.locations, is_flat));
      return is_one_call ? extent.rows * extent.columns : 0;
    });
  }

  [[gnu::always_inline]] Strip Locate(const Location& location, const Rect& block) const {
    const int64_t bytes = SizeOf(location.dtype);
    const bool per_element = location.spread == Spread::kPerElement;
    switch (location.kind) {
      case Location::Kind::kRegister:
        return {registers_ + location.index, location.spread == Spread::kUniform
                                                 ? 0
                                                 : bytes * (per_element ? block.columns : 1)};
      case Location::Kind::kMemory:
        return program_.walks[location.index].StripAt(regions_[location.index], block);
      case Location::Kind::kSupplied: {
        const Strip& supplied = supplied_[location.index];
        const int64_t column = per_element ? block.column - area_.column : 0;
        return {supplied.Row(block.row - area_.row) + column * bytes, supplied.pitch};
      }
      case Location::Kind::kFixed:
        break;
    }
    return {static_cast<std::byte*>(const_cast<void*>(location.fixed))};
  }

  void RunByRows(const Operation& operation, const Rect& extent) const {
    const Place& out = places_[operation.locations[0]];
    const Place& a = places_[operation.locations[1]];
    const Place& b = places_[operation.locations[2]];
    const Place& c = places_[operation.locations[3]];
    for (int64_t row = 0; row < extent.rows; ++row) {
      operation.kernel(out.Row(row), a.Row(row), b.Row(row), c.Row(row), extent.columns);
    }
  }

  void Reduce(const Operation& operation, const Rect& block) const {
    const Place& out = places_[operation.locations[0]];
    const Place& lanes = places_[operation.locations[1]];
    if (lanes.pitch == block.columns * lanes.element_bytes) {
      return operation.reduce(out.data, lanes.data, block.rows, block.columns);
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      operation.reduce(out.Row(row), lanes.Row(row), 1, block.columns);
    }
  }

  void StoreNonTemporal(const Operation& operation, const Rect& block) {
    const Place& in = places_[operation.locations[1]];
    const Walk& walk = program_.walks[operation.walk];
    const Region region = regions_[operation.walk];
    if (!region.is_whole) return Scatter(walk, in, block, region);
    needs_fence_ = true;
    const Strip out = walk.StripAt(region, block);
    const int64_t bytes = block.columns * in.element_bytes;
    if (out.pitch == bytes && in.pitch == bytes) {
      return simd::NonTemporalCopy(out.data, in.data, block.rows * bytes);
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      simd::NonTemporalCopy(out.Row(row), in.Row(row), bytes);
    }
  }

  // Where a part's memory already looks as the register would, later operations read it there.
  void CollectParts(const Operation& operation, const Rect& extent) {
    const ConcatReader concat{program_.walks, regions_, operation.walk,
                              program_.concats[operation.concat]};
    const Location& location = program_.locations[operation.locations[0]];
    Place& out = places_[operation.locations[0]];
    out.data = concat.DenseAddress(extent, location.dtype);
    if (out.data != nullptr) return;
    out.data = registers_ + location.index;
    concat.Collect(extent, location.dtype, out);
  }

  // Runs the operations that only move data.
  absl::Status Move(const Operation& operation, const Rect& extent) const {
    const Place& out = places_[operation.locations[0]];
    const Place& in = places_[operation.locations[1]];
    if (operation.kind == Operation::Kind::kSplat) {
      Splat(in, in.element_bytes, extent, out);
      return absl::OkStatus();
    }
    const Walk& walk = program_.walks[operation.walk];
    if (operation.kind == Operation::Kind::kOffsets) {
      WriteOffsets(walk, extent, out);
      return absl::OkStatus();
    }
    const Region region = regions_[operation.walk];
    if (operation.kind == Operation::Kind::kGather) {
      return Gather(walk, region, extent, in, in.spread == operation.spread, out);
    }
    if (operation.kind == Operation::Kind::kCollect) Collect(walk, region, extent, out);
    if (operation.kind == Operation::Kind::kScatter) Scatter(walk, in, extent, region);
    if (operation.kind == Operation::Kind::kTranspose) {
      const simd::Matrix from = walk.MatrixAt(region, walk.OffsetAt(extent.row, extent.column),
                                              walk.rows.stride(), walk.columns.stride());
      // The hardware prefetcher does not predict the next block, whose lines are far apart.
      simd::Prefetcher ahead =
          from.From(0, extent.columns)
              .PrefetcherFor(extent.rows, extent.columns,
                             extent.rows * extent.columns / simd::kElementsPerTick);
      simd::WidenMatrix(from, extent.rows, extent.columns, reinterpret_cast<float*>(out.data),
                        extent.columns, ahead);
    }
    return absl::OkStatus();
  }

  const TapeProgram& program_;
  const Rect area_;
  const std::span<const Strip> supplied_;
  std::byte* registers_ = nullptr;
  std::byte* staging_ = nullptr;  // null unless a region is interleaved
  Place* places_ = nullptr;       // by location
  Region* regions_ = nullptr;     // by walk; set only for TapeProgram::buffer_walks
  // By operation: the element count if one call of its loop covers the whole block, or else 0.
  int64_t* flat_counts_ = nullptr;
  Rect fitted_;
  bool needs_fence_ = false;
};

// Goes through the blocks of an area, row by row.
class Blocks {
 public:
  Blocks(const Rect& area, int64_t rows, int64_t columns, int64_t plane_rows)
      : area_(area), rows_(rows), columns_(columns), plane_rows_(plane_rows) {
    StartRow(area.row);
  }

  bool done() const { return block_.rows == 0; }
  const Rect& block() const { return block_; }
  void Next() {
    block_.column += columns_;
    block_.columns = std::min(columns_, area_.column + area_.columns - block_.column);
    if (block_.columns <= 0) StartRow(block_.row + block_.rows);
  }

 private:
  void StartRow(int64_t row) {
    block_ = {row, std::min({rows_, area_.row + area_.rows - row, plane_rows_ - row % plane_rows_}),
              area_.column, std::min(columns_, area_.columns)};
  }

  Rect area_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t plane_rows_ = 1;
  Rect block_;
};

// Cuts `area` into at most `streams` parts of whole blocks. Taking blocks from each in rotation
// makes that many memory streams.
Grid PartsOf(const Rect& area, int64_t streams, int64_t block_rows, int64_t block_columns) {
  const int64_t rows = RoundUp(DivideUp(area.rows, streams), block_rows);
  const int64_t across = streams / DivideUp(area.rows, rows);
  return {area, rows, RoundUp(DivideUp(area.columns, across), block_columns)};
}

}  // namespace

absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> supplied, ResultSink sink) {
  Machine machine(program, area, supplied);
  HP_RETURN_IF_ERROR(machine.Start(memory));
  const int64_t columns = std::min(program.block_columns, area.columns);
  const int64_t rows = std::min(program.block_rows, program.block_lanes / columns);
  const Grid parts = program.streams == 1 ? Grid{area, area.rows, area.columns}
                                          : PartsOf(area, program.streams, rows, columns);
  absl::InlinedVector<Blocks, kMostStreams> cursors;
  for (int64_t part = 0; part < parts.size(); ++part) {
    cursors.emplace_back(parts[part], rows, columns, program.frame.plane_rows);
  }
  while (!std::ranges::all_of(cursors, &Blocks::done)) {
    for (Blocks& cursor : cursors) {
      if (cursor.done()) continue;
      HP_RETURN_IF_ERROR(machine.Run(cursor.block(), sink));
      cursor.Next();
    }
  }
  return absl::OkStatus();
}

absl::Status RunTape(const TapeProgram& program, const Share& share, const Rect& area,
                     std::span<const Strip> supplied) {
  if (share.yields != nullptr)
    return RunTape(program, *share.memory, area, supplied, *share.yields);
  HP_DCHECK(program.results.empty());
  return RunTape(program, *share.memory, area, supplied, [](const Rect&, int, Strip) {});
}

double SecondsPerElement(const TapeProgram& program) {
  constexpr double kSecondsPerAddition = 4e-11;
  return kSecondsPerAddition * static_cast<double>(program.cost + 1);
}

Grid TilesOf(const TapeProgram& program, const Rect& area, int workers, int64_t column_step) {
  constexpr double kShortestTile = 4e-6;
  constexpr double kLongestTile = 200e-6;
  if (area.rows == 0 || area.columns == 0) return {};
  const auto lasting = [&](double seconds) {
    return static_cast<int64_t>(seconds / SecondsPerElement(program)) + 1;
  };
  const int64_t elements = std::clamp(DivideUp(area.rows * area.columns, workers),
                                      lasting(kShortestTile), lasting(kLongestTile));
  // A transposed access needs `good_rows` rows to use whole cache lines. That justifies a tile of
  // up to 20 times the usual limit.
  const int64_t least_rows =
      std::min({program.good_rows, area.rows, DivideUp(lasting(20 * kLongestTile), column_step)});
  const int64_t columns = EvenPart(area.columns, elements / least_rows, column_step);
  return {area,
          EvenPart(area.rows, DivideUp(elements, std::min(columns, area.columns)), least_rows),
          columns};
}

}  // namespace halfpipe::cpu
