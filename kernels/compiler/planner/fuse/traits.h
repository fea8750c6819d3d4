// What fusion wants to know about a node before it looks at the node's users.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

struct NodeTraits {
  NodeId anchor = kNoNode;  // see AnchorOf()
  Origin origin;
  // It is its anchor, or a function of all the anchor's elements that the same step could store.
  bool is_epilogue = false;
  // The cost, in additions, of computing one element from scratch, with no intermediate stored.
  int cost = 0;
  // It is made by elementwise operations, views and gathers from tensors in memory, constants,
  // iotas and broadcasts, so computing it again repeats no product or reduction.
  bool shallow = false;
  // As `shallow`, but the broadcasts may be of anything, such as each column's mean.
  bool is_repeatable = false;
  // The element count of the largest of a shallow node's sources.
  SymInt source_elements = 0;
  // Shallow, large, and far larger than its sources, like a position bias for a long sequence.
  bool inflated = false;

  // Cheaper to rematerialize in each user than to store, like a causal mask.
  bool worth_repeating() const { return inflated || (shallow && cost <= 12); }
  // Under a broadcast, cheaper to store once than to compute again for each copy.
  bool worth_storing() const { return cost > 24; }
};

absl::StatusOr<std::vector<NodeTraits>> TraitsOf(const Nodes& nodes, MemoryCharge& charge);

}  // namespace halfpipe
