#include "kernels/cpu/tape/hoist.h"

#include <algorithm>
#include <span>
#include <vector>

namespace halfpipe::cpu {

void HoistInvariants(TapeProgram& program) {
  // Each takes a register for good, and so room in L1.
  constexpr int kMostHoisted = 32;
  constexpr int kMostWholeRegisters = 6;
  const Frame& frame = program.frame;
  const bool has_long_rows = HasLongRows(frame);
  if (frame.outer_rank == 0 && !has_long_rows) return;
  const auto stands_still = [&](int64_t index) {
    const Walk& walk = program.walks[index];
    if (has_long_rows) return walk.columns.Steps(0);
    return walk.rows.stride() == 0 && (walk.rows.is_even() || frame.even_rows);
  };
  std::vector<bool> is_hoisted(program.locations.size(), false);
  const auto is_invariant = [&](int index) -> bool {
    const Location& location = program.locations[index];
    switch (location.kind) {
      case Location::Kind::kRegister:
        return is_hoisted[index];
      case Location::Kind::kMemory:
        return stands_still(location.index);
      case Location::Kind::kSupplied:
        return has_long_rows && location.spread == Spread::kPerRow;
      case Location::Kind::kFixed:
        break;
    }
    return true;
  };
  int hoisted = 0;
  int whole_registers = 0;
  for (Operation& operation : program.operations) {
    using enum Operation::Kind;
    const bool loads = operation.kind == kCollect || operation.kind == kOffsets;
    const bool computes = operation.kind == kKernel || operation.kind == kSplat;
    const bool can_move =
        loads ? stands_still(operation.walk)
              : computes &&
                    std::ranges::all_of(std::span(operation.locations).subspan(1), is_invariant);
    if (!can_move || program.locations[operation.locations[0]].kind != Location::Kind::kRegister)
      continue;
    if (++hoisted > kMostHoisted) return;
    if (operation.spread == Spread::kPerElement && ++whole_registers > kMostWholeRegisters) return;
    is_hoisted[operation.locations[0]] = operation.is_hoisted = true;
    operation.effort = 0;
  }
}

}  // namespace halfpipe::cpu
