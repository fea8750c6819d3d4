// A tape as calls of SIMD loops over blocks of rows and columns.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::cpu {

// How many values something has within a block.
enum class Spread : uint8_t { kUniform, kPerRow, kPerElement };

// Rows shorter than this are packed end to end, since a call for each would cost more.
inline constexpr int64_t kNarrowRow = 32;

// A place that holds one of a block's values.
struct Location {
  enum class Kind : uint8_t {
    kRegister,  // scratch at byte `index`
    kMemory,    // where walk `index` points
    kFixed,     // at `fixed`
    kSupplied,  // the caller's strip number `index`
  };

  Kind kind = Kind::kRegister;
  Spread spread = Spread::kUniform;
  DType dtype = DType::kF32;  // lanes are f32 or i64
  int64_t index = 0;
  const void* fixed = nullptr;
};

struct Operation {
  enum class Kind : uint8_t {
    kKernel,
    kReduce,
    kSplat,
    // The rest go through `walk`.
    kCollect,
    kTranspose,  // collects floats whose rows are adjacent, as lanes
    kGather,
    kOffsets,
    kScatter,
    kNonTemporalStore,  // scatters contiguous rows around the caches
  };

  Kind kind = Kind::kKernel;
  Spread spread = Spread::kUniform;
  // Locations: the result and then the operands. Location 0 stands for none.
  std::array<int, 4> locations = {};
  int walk = 0;
  simd::LaneKernel kernel = nullptr;
  simd::ReduceKernel reduce = nullptr;
};

// Which part of a tape to run. Both lists hold instructions.
struct Recipe {
  // Not computed, but passed in: a kReceive, or reductions over rows longer than a block.
  std::vector<int> supplied;
  // Stores to make. Any other is a result for the caller: a kReduce, or a kYield.
  std::vector<int> roots;
  // A block has this many columns where there are enough, or any number if it is zero.
  int64_t block_columns = 0;
  // Reductions run down the columns, and are the caller's work: one is given as a row with a pitch
  // of 0, and as a root it yields its operand. Blocks then come row by row.
  bool columnwise = false;
  // It runs on the sums of a product, which come one matrix at a time and are already in cache.
  bool is_epilogue = false;
};

inline constexpr int64_t kMostStreams = 8;

// Refers to its plan.
struct TapeProgram {
  Frame frame;
  std::vector<Walk> walks;  // by access
  std::vector<Location> locations;
  std::vector<int> moving_locations;  // whose place depends on the block's
  std::vector<Operation> operations;
  std::vector<int> results;  // locations
  // Blocks are taken in turn from this many parts of a tile, to come near simd::PreferredStreams().
  int64_t streams = 1;
  // Limits of a block.
  int64_t block_lanes = 0;
  int64_t block_rows = 0;
  int64_t block_columns = 0;
  // Blocks with fewer rows than this waste cache lines.
  int64_t good_rows = 1;
  int64_t register_bytes = 0;
  // For one element, in additions.
  int64_t cost = 0;

  // The memory that it owns.
  int64_t heap_bytes() const;
};

TapeProgram CompileTape(const Plan& plan, const LoopNest& nest, const Recipe& recipe);

// The roots that make a recipe run all of a tape: its stores and its yield.
std::vector<int> OutputsOf(const LoopNest& nest);

}  // namespace halfpipe::cpu
