// A tape compiled for the CPU: a list of operations, each of which is a SIMD loop over one block. A
// block is a rectangle of the step's Frame, small enough for its values to stay in L1.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/lanes/lane_kernels.h"
#include "kernels/simd/lanes/run_kernel.h"

namespace halfpipe::cpu {

// How a value varies within a block: not at all, from row to row, or from element to element. A
// value is computed only as often as it varies, and is broadcast where it is used.
enum class Spread : uint8_t { kUniform, kPerRow, kPerElement };

// Rows shorter than this are copied end to end and processed by one call, since a call for each row
// would cost more than the copy. An epilogue cannot do that unless its sums lie end to end too.
inline constexpr int64_t kShortRow = 256;
inline constexpr int64_t kNarrowRow = 32;  // for an epilogue

// Where an operand or a result of an operation lives while a block runs.
struct Location {
  enum class Kind : uint8_t {
    kRegister,  // scratch at byte `index`
    kMemory,    // in a buffer, addressed by walk `index`
    kFixed,     // at `fixed`: a constant or a lookup table
    kSupplied,  // the caller's strip number `index`
  };

  Kind kind = Kind::kRegister;
  Spread spread = Spread::kUniform;
  DType dtype = DType::kF32;  // lanes are f32 or i64
  int64_t index = 0;
  const void* fixed = nullptr;
};

// The Operation::effort of a loop that does little but load and store.
inline constexpr int kLightEffort = 2;

// One loop over a block. kKernel is elementwise, kRun is several of those fused, kReduce reduces
// each row, and kSplat broadcasts.
struct Operation {
  enum class Kind : uint8_t {
    kKernel,
    kRun,
    kReduce,
    kSplat,
    // The rest use `walk`. See walk.h and gather.h for the functions that implement them.
    kCollect,
    kTranspose,     // a kCollect of a transposed float matrix, by SIMD, which also widens to f32
    kCollectParts,  // a kCollect of a concat, whose position is `walk`; see concat.h
    kGather,
    kContains,
    kOffsets,
    kScatter,
    kNonTemporalStore,  // a kScatter of contiguous rows that bypasses the caches
  };

  Kind kind = Kind::kKernel;
  Spread spread = Spread::kUniform;
  // Locations: the result and then the operands. Location 0 stands for none.
  std::array<int, 1 + simd::Run::kMostOperands> locations = {};
  int walk = 0;
  simd::LaneKernel kernel = nullptr;
  simd::ReduceKernel reduce = nullptr;
  int concat = 0;  // an index into TapeProgram::concats
  // For a kKernel, kRun or kGather whose result is in a buffer: whether that bypasses the caches.
  bool non_temporal = false;
  // For a kGather that is the only result for a caller that accumulates: it may hand over the
  // addresses of the table's rows, and copy nothing.
  bool lends_rows = false;
  // Consecutive blocks usually share its result, as they do a bias, or the reciprocal of a long
  // row's sum. So it keeps its register, and runs again only for a block that does not. See
  // hoist.h.
  bool is_hoisted = false;
  // Roughly the time for one element, if the loop can prefetch meanwhile, and otherwise 0. The
  // operations share the prefetching for the next block in this proportion.
  int effort = 0;
  // What a kKernel or kReduce computes. A kKernel without one converts its operand, or looks it up.
  std::optional<Op> op;
  simd::Run run;
};

// An access whose part of the next block is prefetched.
struct Prefetch {
  int walk = 0;
  // For a gather of rows, the location of its indices, which is in a buffer.
  int indices = 0;
  // For a non-temporal store, which reads only the lines that it fills in part.
  bool ends_only = false;
};

inline constexpr size_t kMostPrefetches = 8;

// Which part of a tape to compile, and how. Both lists hold positions in the tape.
struct Recipe {
  // Values that the caller passes in: a kReceive, or the results of reductions from earlier passes.
  std::vector<int> supplied;
  // The instructions to compute, with all that they depend on. A root that is not a store, such as
  // a kReduce or a kYield, is a result for the caller.
  std::vector<int> roots;
  // Reductions give one result for each `segment` columns, so blocks are a multiple of that wide.
  // If it is less than a row, the reductions must be roots. 0 if there are none.
  int64_t segment = 0;
  // The caller cuts the blocks, and accumulates the results with loops of its own.
  // Those take 16-bit floats as they are, and do a share of the prefetching.
  bool caller_accumulates = false;
  // The tape runs on the sums of a product, which come one matrix at a time and are already in
  // cache.
  bool is_epilogue = false;
};

// The nest must outlive it.
struct TapeProgram {
  Frame frame;
  std::vector<Walk> walks;        // by access
  std::vector<int> buffer_walks;  // those through which the operations read or write a buffer
  std::vector<std::vector<int>> concats;  // the walks of each one's parts
  std::vector<Location> locations;
  std::vector<int> moving_locations;  // those whose address changes from block to block
  std::vector<Operation> operations;
  simd::RunKernel run_kernel = nullptr;
  std::vector<int> results;  // locations
  std::vector<Prefetch> prefetches;
  int64_t effort = 0;  // of all operations, and of a caller that accumulates
  // The most elements, rows and columns of a block.
  int64_t block_lanes = 0;
  int64_t block_rows = 0;
  int64_t block_columns = 0;
  // These two are as in Recipe.
  int64_t segment = 0;
  bool caller_accumulates = false;
  // With a transposed access, blocks with fewer rows than this use only part of each cache line.
  int64_t good_rows = 1;
  int64_t register_bytes = 0;
  // The work for one element, counted in additions.
  int64_t cost = 0;

  // The most elements that a block has of a value with `spread`.
  int64_t LanesOf(Spread spread) const {
    if (spread == Spread::kUniform) return 1;
    return spread == Spread::kPerRow ? block_rows : block_lanes;
  }
  // The heap memory that the program owns.
  int64_t heap_bytes() const;
};

// `buffers` are those that the nest's accesses name.
TapeProgram CompileTape(std::span<const Buffer> buffers, const LoopNest& nest,
                        const Recipe& recipe);
inline TapeProgram CompileTape(const Plan& plan, const LoopNest& nest, const Recipe& recipe) {
  return CompileTape(plan.buffers, nest, recipe);
}

// The roots that make a recipe run all of a tape: its stores and its yield.
std::vector<int> OutputsOf(const LoopNest& nest);

}  // namespace halfpipe::cpu
