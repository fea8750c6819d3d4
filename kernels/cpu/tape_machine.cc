#include "kernels/cpu/tape_machine.h"

#include <array>

#include "kernels/cpu/scratch.h"
#include "kernels/simd/widen_matrix.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe::cpu {
namespace {

// A slot within the current block.
struct Place : Strip {
  Spread spread;
  int64_t element_bytes;
};

class Machine {
 public:
  Machine(const TapeProgram& program, const Rect& area, std::span<const Strip> given)
      : program_(program), area_(area), given_(given) {}

  absl::Status Start(const BandMemory& memory) {
    thread_local Scratch registers;
    thread_local Scratch places;
    thread_local Scratch regions;
    HP_ASSIGN_OR_RETURN(registers_, registers.Get<std::byte>(program_.register_bytes));
    HP_ASSIGN_OR_RETURN(places_, places.Get<Place>(std::ssize(program_.slots)));
    HP_ASSIGN_OR_RETURN(regions_, regions.Get<Region>(std::ssize(program_.walks)));
    for (size_t index = 0; index < program_.walks.size(); ++index) {
      const BufferId buffer = program_.walks[index].access->buffer;
      regions_[index] = buffer == kNoBuffer ? Region() : memory.RegionOf(buffer);
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Rect& block, ResultSink sink) {
    for (size_t index = 0; index < program_.slots.size(); ++index) {
      const Slot& slot = program_.slots[index];
      places_[index] = {Locate(slot, block), slot.spread, SizeOf(slot.dtype)};
    }
    for (const Operation& operation : program_.operations) {
      if (!program_.streams.empty()) Prefetch(block, &operation - program_.operations.data());
      Rect extent = block;
      if (operation.spread < Spread::kPerElement) extent.columns = 1;
      if (operation.spread < Spread::kPerRow) extent.rows = 1;
      if (operation.kind == Operation::Kind::kKernel) {
        RunKernel(operation, extent);
      } else if (operation.kind == Operation::Kind::kReduce) {
        Reduce(operation, block);
      } else {
        HP_RETURN_IF_ERROR(Move(operation, extent));
      }
    }
    for (int index = 0; index < std::ssize(program_.results); ++index) {
      sink(block, index, places_[program_.results[index]]);
    }
    return absl::OkStatus();
  }

 private:
  Strip Locate(const Slot& slot, const Rect& block) const {
    const int64_t bytes = SizeOf(slot.dtype);
    const bool per_element = slot.spread == Spread::kPerElement;
    switch (slot.kind) {
      case Slot::Kind::kRegister:
        return {registers_ + slot.index,
                slot.spread == Spread::kUniform ? 0 : bytes * (per_element ? block.columns : 1)};
      case Slot::Kind::kMemory: {
        const Walk& walk = program_.walks[slot.index];
        return {walk.Address(regions_[slot.index], walk.OffsetAt(block.row, block.column)),
                walk.rows.stride() * bytes};
      }
      case Slot::Kind::kGiven: {
        const Strip& given = given_[slot.index];
        const int64_t column = per_element ? block.column - area_.column : 0;
        return {given.Row(block.row - area_.row) + column * bytes, given.pitch};
      }
      case Slot::Kind::kFixed:
        break;
    }
    return {static_cast<std::byte*>(const_cast<void*>(slot.fixed))};
  }

  // Each operation reads few arrays, too few to keep memory busy, so it asks for a part of all.
  void Prefetch(const Rect& block, int64_t operation) const {
    constexpr int64_t kDistance = 4096;
    const int64_t part = DivideUp(block.rows * block.columns, std::ssize(program_.operations));
    for (const int slot : program_.streams) {
      const int64_t bytes = part * places_[slot].element_bytes;
      const std::byte* first = places_[slot].data + kDistance + operation * bytes;
      for (int64_t offset = 0; offset < bytes; offset += kCacheLineBytes) {
        __builtin_prefetch(first + offset, /*rw=*/0, /*locality=*/2);
      }
    }
  }

  void RunKernel(const Operation& operation, const Rect& extent) const {
    const Place& out = places_[operation.slots[0]];
    const Place& a = places_[operation.slots[1]];
    const Place& b = places_[operation.slots[2]];
    const Place& c = places_[operation.slots[3]];
    const auto is_flat = [&](const Place& place) {
      const int64_t row_bytes =
          place.spread == operation.spread ? extent.columns * place.element_bytes : 0;
      return place.pitch == row_bytes;
    };
    if (extent.rows == 1 || (is_flat(out) && is_flat(a) && is_flat(b) && is_flat(c))) {
      return operation.kernel(out.data, a.data, b.data, c.data, extent.rows * extent.columns);
    }
    for (int64_t row = 0; row < extent.rows; ++row) {
      operation.kernel(out.Row(row), a.Row(row), b.Row(row), c.Row(row), extent.columns);
    }
  }

  void Reduce(const Operation& operation, const Rect& block) const {
    const Place& out = places_[operation.slots[0]];
    const Place& lanes = places_[operation.slots[1]];
    if (lanes.pitch == block.columns * lanes.element_bytes) {
      return operation.reduce(out.data, lanes.data, block.rows, block.columns);
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      operation.reduce(out.Row(row), lanes.Row(row), 1, block.columns);
    }
  }

  absl::Status Move(const Operation& operation, const Rect& extent) const {
    const Place& out = places_[operation.slots[0]];
    const Place& in = places_[operation.slots[1]];
    if (operation.kind == Operation::Kind::kSplat) {
      Splat(in, in.element_bytes, extent, out);
      return absl::OkStatus();
    }
    const Walk& walk = program_.walks[operation.walk];
    const Region region = regions_[operation.walk];
    if (operation.kind == Operation::Kind::kGather) {
      return Gather(walk, region, extent, in, in.spread == operation.spread, out);
    }
    if (operation.kind == Operation::Kind::kCollect) Collect(walk, region, extent, out);
    if (operation.kind == Operation::Kind::kScatter) Scatter(walk, in, extent, region);
    if (operation.kind == Operation::Kind::kOffsets) WriteOffsets(walk, extent, out);
    if (operation.kind == Operation::Kind::kTranspose) {
      const simd::Matrix from{walk.Address(region, walk.OffsetAt(extent.row, extent.column)),
                              walk.dtype, walk.rows.stride(), walk.columns.stride()};
      // The hardware does not foresee where the next block lies.
      simd::Lookahead ahead =
          from.From(0, extent.columns)
              .Prefetcher(extent.rows, extent.columns,
                          extent.rows * extent.columns / simd::kElementsPerBeat);
      simd::WidenMatrix(from, extent.rows, extent.columns, reinterpret_cast<float*>(out.data),
                        extent.columns, ahead);
    }
    return absl::OkStatus();
  }

  const TapeProgram& program_;
  const Rect area_;
  const std::span<const Strip> given_;
  std::byte* registers_ = nullptr;
  Place* places_ = nullptr;    // by slot
  Region* regions_ = nullptr;  // by walk
};

}  // namespace

absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> given, ResultSink sink) {
  Machine machine(program, area, given);
  HP_RETURN_IF_ERROR(machine.Start(memory));
  const int64_t columns = std::min(program.block_columns, area.columns);
  const int64_t rows = std::min(program.block_rows, program.block_lanes / columns);
  const int64_t plane = program.frame.plane_rows;
  const int64_t row_end = area.row + area.rows;
  const int64_t column_end = area.column + area.columns;
  for (Rect block = area; block.row < row_end; block.row += block.rows) {
    block.rows = std::min({rows, row_end - block.row, plane - block.row % plane});
    for (block.column = area.column; block.column < column_end; block.column += columns) {
      block.columns = std::min(columns, column_end - block.column);
      HP_RETURN_IF_ERROR(machine.Run(block, sink));
    }
  }
  return absl::OkStatus();
}

absl::Status RunTape(const TapeProgram& program, const BandMemory& memory, const Rect& area,
                     std::span<const Strip> given) {
  return RunTape(program, memory, area, given, [](const Rect&, int, Strip) {});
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
  const int64_t least_rows = std::min(program.good_rows, area.rows);
  const int64_t columns = EvenPart(area.columns, elements / least_rows, column_step);
  return {area,
          EvenPart(area.rows, DivideUp(elements, std::min(columns, area.columns)), least_rows),
          columns};
}

}  // namespace halfpipe::cpu
