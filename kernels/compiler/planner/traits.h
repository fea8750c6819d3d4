// What fusion wants to know about a node before it looks at the node's users.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/planner/simplify.h"

namespace halfpipe {

struct NodeTraits {
  NodeId anchor = kNoNode;  // see AnchorOf()
  // The elementwise work, in additions, of computing one element with nothing stored on the way.
  int cost = 0;
  // Made from tensors in memory, generators and broadcasts alone.
  bool shallow = false;
  // The most elements of any of those.
  int64_t source_elements = 0;
  // Shallow, large, and far larger than its sources, like a position bias for a long sequence.
  bool inflated = false;

  // Cheaper to compute in each user than to store, like a causal mask.
  bool worth_repeating() const { return inflated || (shallow && cost <= 12); }
  // Dearer to compute again for each copy of a broadcast than to store.
  bool worth_storing() const { return cost > 24; }
};

absl::StatusOr<std::vector<NodeTraits>> TraitsOf(const Nodes& nodes, MemoryCharge& charge);

}  // namespace halfpipe
