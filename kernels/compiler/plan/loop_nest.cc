#include "kernels/compiler/plan/loop_nest.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/compiler/compile_meter.h"

namespace halfpipe {

int64_t LoopNest::row_length() const {
  int64_t length = 1;
  for (size_t axis = shape.size() - row_rank; axis < shape.size(); ++axis) length *= shape[axis];
  return length;
}

int LoopNest::AddAccess(Access access) {
  accesses.push_back(std::move(access));
  return static_cast<int>(accesses.size()) - 1;
}

std::vector<int> LoopNest::InstructionsOf(Instruction::Kind kind) const {
  std::vector<int> found;
  for (int index = 0; index < std::ssize(tape); ++index) {
    if (tape[index].kind == kind) found.push_back(index);
  }
  return found;
}

bool LoopNest::Has(Instruction::Kind kind) const {
  return std::ranges::find(tape, kind, &Instruction::kind) != tape.end();
}

std::vector<int> LoopNest::PartsAt(int position) const {
  std::vector<int> parts;
  for (int index = 0; index < std::ssize(accesses); ++index) {
    const std::optional<Window>& window = accesses[index].window;
    if (window && window->position == position) parts.push_back(index);
  }
  return parts;
}

size_t LoopNest::SeamAxis(const Window& window) const {
  const Shape& strides = accesses[window.position].layout.strides;
  return std::ranges::find(strides, 1) - strides.begin();
}

void LoopNest::MarkPerRow() {
  if (!Has(Instruction::Kind::kReduce)) return;
  const auto stays_put = [&](int access) {
    const auto along_row = std::span(accesses[access].layout.strides).last(row_rank);
    return std::ranges::count(along_row, 0) == row_rank;
  };
  const auto is_per_row = [&](int operand) { return operand < 0 || tape[operand].per_row; };
  for (Instruction& instruction : tape) {
    const bool moves = (instruction.has_access() && !stays_put(instruction.argument)) ||
                       (instruction.kind == Instruction::Kind::kLoadParts &&
                        !std::ranges::all_of(PartsAt(instruction.argument), stays_put));
    instruction.per_row = instruction.kind == Instruction::Kind::kReduce ||
                          (!moves && std::ranges::all_of(instruction.operands, is_per_row));
  }
}

void LoopNest::InsertUnitAxis(size_t axis) {
  shape.insert(shape.begin() + axis, 1);
  for (Access& access : accesses) {
    access.layout.strides.insert(access.layout.strides.begin() + axis, 0);
  }
}

int64_t HeapBytes(const LoopNest& nest) {
  return HeapBytes(nest.tape) + HeapBytes(nest.accesses) + HeapBytes(nest.constants);
}

}  // namespace halfpipe
