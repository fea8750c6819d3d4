#include "kernels/cpu/tape/registers.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "kernels/tensor/memory.h"

namespace halfpipe::cpu {
namespace {

// The budget for a block's registers: most of a small L1 cache, leaving room for the data that is
// loaded and stored.
constexpr int64_t kCachedBytes = 24 << 10;
// The budget when a block needs more rows than fit L1, so that a transposed access uses whole cache
// lines.
constexpr int64_t kMostBytes = 1 << 20;

// Values with the same spread and element size can reuse a register, even as the operand and the
// result of one operation.
using RegisterClass = std::pair<Spread, int64_t>;

// Linear-scan register allocation: sets each register location's index to a register number, and
// reuses a register after its last read. Returns the class of each register.
std::vector<RegisterClass> ShareRegisters(TapeProgram& program) {
  std::vector<const Operation*> last_reader(program.locations.size(), nullptr);
  for (const Operation& operation : program.operations) {
    for (size_t i = 1; i < operation.locations.size(); ++i)
      last_reader[operation.locations[i]] = &operation;
  }
  for (const int result : program.results) last_reader[result] = nullptr;
  for (const Operation& operation : program.operations) {
    if (operation.is_hoisted) last_reader[operation.locations[0]] = nullptr;
  }

  std::vector<RegisterClass> registers;
  std::map<RegisterClass, std::vector<int64_t>> free;
  for (const Operation& operation : program.operations) {
    for (size_t i = 1; i < operation.locations.size(); ++i) {
      const Location& operand = program.locations[operation.locations[i]];
      if (operand.kind != Location::Kind::kRegister ||
          last_reader[operation.locations[i]] != &operation) {
        continue;
      }
      last_reader[operation.locations[i]] = nullptr;
      free[registers[operand.index]].push_back(operand.index);
    }
    Location& result = program.locations[operation.locations[0]];
    if (result.kind != Location::Kind::kRegister) continue;
    const RegisterClass wanted = {result.spread, SizeOf(result.dtype)};
    std::vector<int64_t>& unused = free[wanted];
    if (unused.empty() || operation.is_hoisted) {
      unused.push_back(std::ssize(registers));
      registers.push_back(wanted);
    }
    result.index = unused.back();
    unused.pop_back();
  }
  return registers;
}

void SizeBlocks(int64_t lane_bytes, TapeProgram& program) {
  constexpr int64_t kLeastLanes = 512;
  constexpr int64_t kMostRows = 1024;
  constexpr int64_t kTransposedColumns = 256;
  // A single loop has no value to keep in L1, and the pause between blocks is long enough to drain
  // its loads. So its blocks are bounded only by a copy's size, or by how far ahead is worth
  // prefetching. Several loops must leave room in L1 for the operands that they read in place.
  int64_t fitting = kCachedBytes / (lane_bytes + 2);
  const auto is_loop = [](const Operation& operation) { return operation.effort > 0; };
  if (std::ranges::count_if(program.operations, is_loop) <= 1 && lane_bytes <= 4 &&
      program.good_rows == 1) {
    fitting = program.prefetches.empty() && lane_bytes == 0 ? 64 << 10 : 8 << 10;
  }
  const int64_t lanes = std::max<int64_t>(fitting / kLeastLanes, 1) * kLeastLanes;
  const int64_t wanted = program.good_rows > 1 ? kTransposedColumns : lanes;
  const int64_t step = std::max<int64_t>(program.segment, 1);
  program.block_columns =
      std::min(std::max(wanted / step, int64_t{1}) * step, program.frame.columns);
  const int64_t rows =
      std::min(program.good_rows, kMostBytes / (lane_bytes + 4) / program.block_columns);
  program.block_lanes = std::max(lanes, std::max<int64_t>(rows, 1) * program.block_columns);
  program.block_rows = std::min(kMostRows, program.block_lanes);
}

}  // namespace

void AssignRegisters(TapeProgram& program) {
  const std::vector<RegisterClass> registers = ShareRegisters(program);
  int64_t lane_bytes = 0;
  for (const auto& [spread, bytes] : registers)
    lane_bytes += spread == Spread::kPerElement ? bytes : 0;
  SizeBlocks(lane_bytes, program);

  std::vector<int64_t> offsets;
  for (const auto& [spread, bytes] : registers) {
    offsets.push_back(program.register_bytes);
    program.register_bytes += RoundUp(program.LanesOf(spread) * bytes, kCacheLineBytes);
  }
  for (Location& location : program.locations) {
    if (location.kind == Location::Kind::kRegister) location.index = offsets[location.index];
  }
}

}  // namespace halfpipe::cpu
