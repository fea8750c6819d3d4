#include "kernels/cpu/reduce/column_nests.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/compiler/compile_meter.h"
#include "kernels/cpu/common/transposed.h"
#include "kernels/cpu/reduce/levels.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;

int Append(LoopNest& nest, const Instruction& instruction) {
  nest.tape.push_back(instruction);
  return static_cast<int>(nest.tape.size()) - 1;
}

// By instruction: whether it needs a total.
std::vector<bool> NeedsTotals(const Tape& tape, const std::vector<size_t>& depths) {
  std::vector<bool> needs(tape.size(), false);
  for (size_t index = 0; index < tape.size(); ++index) {
    const Instruction& user = tape[index];
    if (user.kind == Kind::kReduce) needs[index] = true;
    if (user.per_row && user.kind != Kind::kReduce) continue;
    for (const int operand : user.operands) {
      if (operand >= 0 && tape[operand].per_row && depths[operand] > 0) needs[operand] = true;
    }
  }
  return needs;
}

}  // namespace

ColumnNests::ColumnNests(const Plan& plan, const LoopNest& step)
    : elements(step), first_total(static_cast<int>(step.accesses.size())) {
  std::map<BufferId, BufferId> renamed;
  for (Access& access : elements.accesses) {
    Buffer& copy = buffers.emplace_back();
    if (access.buffer == kNoBuffer) continue;
    const Buffer& buffer = plan.buffers[access.buffer];
    copy = {.dtype = buffer.dtype,
            .elements = buffer.elements,
            .is_output = buffer.is_output,
            .cell = buffer.cell};
    access.buffer = renamed.try_emplace(access.buffer, buffers.size() - 1).first->second;
  }

  const int64_t outer_rank = std::ssize(step.shape) - step.row_rank;
  Layout by_row{.strides = Shape(step.shape.size(), 0)};
  for (int64_t axis = outer_rank, stride = 1; axis-- > 0; stride *= step.shape[axis]) {
    by_row.strides[axis] = stride;
  }
  const std::vector<size_t> depths = ReductionDepths(step.tape);
  const std::vector<bool> needs_total = NeedsTotals(step.tape, depths);
  for (size_t index = 0; index < step.tape.size(); ++index) {
    if (!needs_total[index]) continue;
    elements.AddAccess({.buffer = static_cast<BufferId>(buffers.size()), .layout = by_row});
    buffers.push_back({.dtype = LaneType(step.tape[index].lane), .cell = 0});
  }
  rows = elements;

  levels.resize(std::ranges::max(depths));
  int total = 0;
  for (int index = 0; index < std::ssize(step.tape); ++index) {
    const Instruction& instruction = step.tape[index];
    Level& level = levels[std::max<size_t>(depths[index], 1) - 1];
    if (instruction.kind == Kind::kStore) {
      (instruction.per_row ? level.stores : element_stores).push_back(index);
    }
    if (!needs_total[index]) continue;
    Instruction move{.kind = Kind::kLoad,
                     .dtype = LaneType(instruction.lane),
                     .lane = instruction.lane,
                     .argument = first_total + total};
    elements.tape[index] = move;
    if (instruction.kind == Kind::kReduce) {
      rows.tape[index] = move;
      level.yields.push_back(Append(
          elements,
          {.kind = Kind::kYield, .lane = instruction.lane, .operands = instruction.operands}));
      level.totals.push_back(total);
      level.ops.push_back(instruction.op);
    } else {
      move.kind = Kind::kStore;
      move.operands[0] = index;
      level.stores.push_back(Append(rows, move));
    }
    ++total;
  }

  elements = Transposed(std::move(elements));
  rows.shape.resize(outer_rank);
  for (Access& access : rows.accesses) access.layout.strides.resize(outer_rank);
  rows.row_rank = 1;
}

int64_t ColumnNests::heap_bytes() const {
  int64_t bytes = HeapBytes(elements) + HeapBytes(element_stores) + HeapBytes(rows) +
                  HeapBytes(levels) + HeapBytes(buffers);
  for (const Level& level : levels) {
    bytes += HeapBytes(level.yields) + HeapBytes(level.totals) + HeapBytes(level.ops) +
             HeapBytes(level.stores);
  }
  return bytes;
}

}  // namespace halfpipe::cpu
