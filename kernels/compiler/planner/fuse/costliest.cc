#include "kernels/compiler/planner/fuse/costliest.h"

#include <algorithm>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

// These are on the scale of OpInfo::cost, which is 1 for an addition.
constexpr int kCostOfReceived = 1 << 11;  // a product, an attention, a convolution or a pooling
constexpr int kCostOfWriter = 1 << 10;    // a sort, a scan, a top-k or a scatter
constexpr int kCostOfGather = 16;
constexpr int kCostOfReduction = 4;
// An operation that runs for each element counts this many times more than one that runs per row.
constexpr int kElementsPerRow = 128;

int CostOfOneResult(const Instruction& instruction) {
  switch (instruction.kind) {
    case Instruction::Kind::kReceive:
      return kCostOfReceived;
    case Instruction::Kind::kGather:
    case Instruction::Kind::kContains:
      return kCostOfGather;
    case Instruction::Kind::kReduce:
      return kCostOfReduction;
    case Instruction::Kind::kApply:
    case Instruction::Kind::kLookup:
      return InfoOf(instruction.op).cost;
    case Instruction::Kind::kConstant:
    case Instruction::Kind::kIota:
    case Instruction::Kind::kLoad:
    case Instruction::Kind::kLoadParts:
    case Instruction::Kind::kStore:
    case Instruction::Kind::kYield:
      return 0;
  }
  HP_UNREACHABLE();
}

int CostOf(const Group& group, const Group::Term& term) {
  if (term.alias >= 0) return 0;
  // The hint leaves no guard, and a stride that is 0 is so at every size.
  const bool is_per_row = group.is<Group::Reduce>() && !term.layout.strides.empty() &&
                          term.layout.strides.back().hint() == 0 &&
                          term.instruction.kind != Instruction::Kind::kReduce;
  return CostOfOneResult(term.instruction) * (is_per_row ? 1 : kElementsPerRow);
}

}  // namespace

int32_t CostliestPosition(const Group& group) {
  int32_t position = group.writer_position();
  int most = kCostOfWriter * kElementsPerRow;
  if (position == kNoPosition) {
    position = group.terms()[group.stores().front().term].position;
    most = 0;
  }
  // Users come before their operands, so the last of equally costly operations wins.
  for (const Group::Term& term : group.terms()) {
    const int cost = CostOf(group, term);
    if (cost <= most && position != kNoPosition) continue;
    most = cost;
    position = term.position;
  }
  return std::max(position, 0);
}

}  // namespace halfpipe
