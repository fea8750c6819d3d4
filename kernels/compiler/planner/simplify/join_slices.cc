#include "kernels/compiler/planner/simplify/join_slices.h"

#include <span>
#include <utility>

namespace halfpipe {
namespace {

// Lengthens the view `run` along `axis`, if `next` continues it.
bool TryExtend(Node& run, const Node& next, size_t axis) {
  if (next.kind != NodeKind::kView || next.operands != run.operands) return false;
  const SymInt length = run.type.shape[axis];
  const SymInt added = next.type.shape[axis];
  SymLayout longer = run.layout;
  if (length == 1) longer.strides[axis] = next.layout.offset - run.layout.offset;
  SymLayout expected{longer.offset + length * longer.strides[axis], longer.strides};
  if (added == 1) expected.strides[axis] = 0;
  if (next.layout != expected) return false;
  run.layout = std::move(longer);
  run.type.shape[axis] += added;
  return true;
}

}  // namespace

std::vector<NodeId> JoinSlices(const Nodes& nodes, const Node& concat, AddNode add) {
  // Any two rows are evenly spaced, but nothing is gained by a view of so few.
  constexpr size_t kShortestRun = 4;
  std::vector<NodeId> joined;
  for (std::span rest = concat.operands; !rest.empty();) {
    size_t count = 1;
    if (nodes[rest[0]].kind == NodeKind::kView) {
      Node run = nodes[rest[0]];
      while (count < rest.size() && TryExtend(run, nodes[rest[count]], concat.index)) ++count;
      if (count >= kShortestRun) {
        joined.push_back(add(std::move(run)));
        rest = rest.subspan(count);
        continue;
      }
    }
    joined.push_back(rest[0]);
    rest = rest.subspan(1);
  }
  return joined;
}

}  // namespace halfpipe
