#include "kernels/compiler/planner/fuse/recompute.h"

#include <algorithm>

namespace halfpipe {
namespace {

// A row is worth a step of its own if another reads it this many times.
constexpr int64_t kLeastRepeats = 64;

}  // namespace

bool IsLargeAndLight(const Node& node, const NodeTraits& traits, const Tactics& tactics) {
  constexpr int kMostCost = 32;
  return traits.is_repeatable && traits.cost <= kMostCost &&
         node.type.elements() >= tactics.large_elements / 16;
}

bool ShouldRecompute(FusionState& state, NodeId id, const NodeTraits& traits,
                     const Tactics& tactics) {
  // Each node of a chain inherits its users' groups, so without a bound the work would be
  // quadratic.
  constexpr size_t kMostUses = 3;
  const Node& node = state.nodes()[id];
  const std::vector<Use>& uses = state.demand(id).uses;
  if (uses.size() < 2 || uses.size() > kMostUses || !IsLargeAndLight(node, traits, tactics)) {
    return false;
  }
  const auto reads_once = [&](Use use) {
    return IsPermutation(state.group(use.group).shape(), state.TermOf(use).layout,
                         node.type.elements());
  };
  const auto reads_by_bands = [&](Use use) {
    const Group& group = state.group(use.group);
    const SymShape& shape = group.shape();
    return IsDense(shape, state.TermOf(use).layout) &&
           ElementCount(SymShape(shape.end() - group.row_rank(), shape.end())) <=
               tactics.large_elements / 4;
  };
  return std::ranges::all_of(uses, reads_once) && !std::ranges::all_of(uses, reads_by_bands);
}

bool ShouldHoist(FusionState& state, NodeId id, const NodeTraits& traits, Use use,
                 const Tactics& tactics) {
  constexpr int kLeastCost = 3;
  constexpr int64_t kLongestRow = 1 << 16;
  const Node& node = state.nodes()[id];
  if (node.kind != NodeKind::kApply || traits.cost < kLeastCost) return false;
  const SymShape& strides = state.TermOf(use).layout.strides;
  if (std::ranges::count(strides, SymInt(0)) == 0 || strides.back() == 0) return false;
  const SymInt elements = ElementCount(state.group(use.group).shape());
  return elements >= tactics.large_elements / 4 &&
         node.type.elements() <= Min(kLongestRow, elements / kLeastRepeats);
}

bool ShouldPack(FusionState& state, Use use, const Tactics& tactics) {
  constexpr int64_t kLongestRow = 1 << 20;
  const SymShape& strides = state.TermOf(use).layout.strides;
  if (strides.size() < 2 || strides.back() == 1 || strides.back() == 0 ||
      std::ranges::count(strides, SymInt(0)) + 1 < std::ssize(strides)) {
    return false;
  }
  const SymShape& shape = state.group(use.group).shape();
  const SymInt elements = ElementCount(shape);
  return elements >= tactics.large_elements / 4 &&
         shape.back() <= Min(kLongestRow, elements / kLeastRepeats);
}

}  // namespace halfpipe
