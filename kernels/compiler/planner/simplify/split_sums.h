// Cuts a reduction or a product along the axis that it combines, so that a large computed operand
// can pass through it band by band. The cuts are where the CPU's kernels start a new partial sum
// anyway, so its results keep their bits.
#pragma once

#include <optional>
#include <vector>

#include "kernels/compiler/planner/simplify/graph_editor.h"

namespace halfpipe {

class SumSplitter {
 public:
  // The graph is not edited yet. Check the meter before using the result.
  SumSplitter(const Graph& graph, GraphEditor& editor, const Tactics& tactics);

  // For the node that is being visited: an equal one that reads its operands in blocks, if that
  // saves memory.
  std::optional<Node> Split(const Node& node);

 private:
  std::optional<Node> SplitReduction(const Node& reduce);
  std::optional<Node> SplitRows(const Node& reduce, const SymShape& kept, const SymShape& row);
  std::optional<Node> SplitDepth(const Node& product);
  // Reduces each `length` consecutive elements of `x`, and returns the results in this shape.
  NodeId ReduceRuns(const Node& reduce, NodeId x, const SymShape& shape, SymInt length);
  // Adds the rows of each f32 matrix in order, as a product adds the sums of its chains.
  NodeId AddRows(NodeId x);

  GraphEditor& editor_;
  const Nodes& nodes_;
  const Tactics& tactics_;
  MemoryCharge charge_;
  // By Origin::source: whether anything but a single round of reductions needs its elements.
  std::vector<bool> is_needed_otherwise_;
};

}  // namespace halfpipe
