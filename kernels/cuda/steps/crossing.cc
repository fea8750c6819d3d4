#include "kernels/cuda/steps/crossing.h"

#include <cstdlib>
#include <utility>

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;

// Memory is read in sectors of this size.
constexpr int64_t kSectorBytes = 32;
// The most shared memory that a kernel may declare.
constexpr int64_t kStaticSharedBytes = int64_t{48} << 10;

// The bytes from one element of an access to the next along `axis`.
int64_t Pitch(const StepContext& context, int access, int axis) {
  return std::abs(context.nest.accesses[access].layout.strides[axis]) *
         SizeOf(context.TypeOf(access));
}

// Whether neighbours along `axis` share a sector.
bool IsCloseAlong(const StepContext& context, int access, int axis) {
  const int64_t pitch = Pitch(context, access, axis);
  return context.nest.shape[axis] > 1 && pitch > 0 && pitch < kSectorBytes;
}

// The loads and stores that run along `axis`, as far as their tiles fit in shared memory.
Crossing TilesAlong(const StepContext& context, int axis) {
  const LoopNest& nest = context.nest;
  const int last = static_cast<int>(nest.shape.size()) - 1;
  // With less, most of a tile would be empty, and a warp reads neighbouring memory without one.
  if (nest.shape[axis] < kernel::kGroup / 2 || nest.shape[last] <= kernel::kGroup ||
      nest.shape[axis] * nest.shape[last] < (1 << kernel::kTileShift) / 4) {
    return {};
  }
  Crossing crossing;
  int64_t shared_bytes = 0;
  for (int i = 0; i < std::ssize(nest.tape); ++i) {
    const Instruction& instruction = nest.tape[i];
    if (instruction.kind != Kind::kLoad && instruction.kind != Kind::kStore) continue;
    const int access = instruction.argument;
    const int64_t bytes =
        (SizeOf(instruction.dtype) << kernel::kTileShift) + kernel::kTilePaddingBytes;
    if (!IsCloseAlong(context, access, axis) ||
        Pitch(context, access, last) <= Pitch(context, access, axis) ||
        shared_bytes + bytes > kStaticSharedBytes) {
      continue;
    }
    shared_bytes += bytes;
    crossing.axis = axis;
    crossing.instructions.push_back(i);
  }
  return crossing;
}

Crossing CrossingOfMap(const StepContext& context) {
  Crossing best;
  for (int axis = static_cast<int>(context.nest.shape.size()) - 2; axis >= 0; --axis) {
    Crossing crossing = TilesAlong(context, axis);
    if (crossing.instructions.size() > best.instructions.size()) best = std::move(crossing);
  }
  return best;
}

// Each access votes with the size of its elements. One that is the same for neighbouring rows, such
// as a mask, is served as well either way.
Crossing CrossingOfReduction(const StepContext& context) {
  const LoopNest& nest = context.nest;
  const int last = static_cast<int>(nest.shape.size()) - 1;
  const int axis = last - nest.row_rank;
  if (axis < 0) return {};
  int64_t lead = 0;
  Crossing crossing = {.axis = axis};
  for (int i = 0; i < std::ssize(nest.tape); ++i) {
    const Instruction& instruction = nest.tape[i];
    if (!instruction.has_access() || instruction.kind == Kind::kIota || instruction.per_row) {
      continue;
    }
    const int access = instruction.kind == Kind::kLoadParts
                           ? nest.PartsAt(instruction.argument).front()
                           : instruction.argument;
    const int64_t across = Pitch(context, access, axis);
    const int64_t along = Pitch(context, access, last);
    if (along > 0 && along <= across) {
      lead -= SizeOf(context.TypeOf(access));
    } else if (IsCloseAlong(context, access, axis)) {
      lead += SizeOf(context.TypeOf(access));
      crossing.instructions.push_back(i);
    }
  }
  return lead > 0 ? crossing : Crossing();
}

}  // namespace

Crossing FindCrossing(const StepContext& context) {
  if (context.nest.Has(Kind::kReduce)) {
    return context.fast_paths.Has(FastPath::kColumnReduction) ? CrossingOfReduction(context)
                                                              : Crossing();
  }
  return context.fast_paths.Has(FastPath::kTiledTranspose) ? CrossingOfMap(context) : Crossing();
}

}  // namespace halfpipe::cuda
